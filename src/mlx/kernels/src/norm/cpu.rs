use std::sync::Arc;

use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::Norm;
use crate::cpu::{Disjoint, Workers, math, node, vectorized};

#[derive(Clone)]
pub struct RmsNorm {
    pub weight: Arc<[f32]>,
    pub eps: f32,
    pub workers: Arc<Workers>,
}

impl Norm for RmsNorm {
    fn apply(&self, x: &Array) -> Result<Array> {
        let Self { weight, eps, workers } = self.clone();
        let [normed] = node([x], [(x.shape(), Dtype::Float32)], move |[x], [normed]| {
            let (x, width) = (x.read(), weight.len());
            workers.fill_rows(normed.write(), width, |token, normed| {
                normed.copy_from_slice(&x[token * width..][..width]);
                vectorized!(|_simd| math::rms_norm(normed, &weight, eps));
            });
        })?;
        Ok(normed)
    }

    fn add_and_apply(&self, x: &Array, delta: &Array) -> Result<[Array; 2]> {
        let Self { weight, eps, workers } = self.clone();
        node([x, delta], [(x.shape(), Dtype::Float32); 2], move |[x, delta], [sum, normed]| {
            let (x, delta, width) = (x.read::<f32>(), delta.read::<f32>(), weight.len());
            let sum = Disjoint::new(sum.write());
            workers.fill_rows(normed.write(), width, |token, normed| {
                let row = token * width..(token + 1) * width;
                // SAFETY: `fill_rows` visits each token once.
                let sum = unsafe { sum.part(row.clone()) };
                vectorized!(|_simd| {
                    for ((sum, x), delta) in sum.iter_mut().zip(&x[row.clone()]).zip(&delta[row]) {
                        *sum = x + delta;
                    }
                    normed.copy_from_slice(sum);
                    math::rms_norm(normed, &weight, eps);
                });
            });
        })
    }
}
