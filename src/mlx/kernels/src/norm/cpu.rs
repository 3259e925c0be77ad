use std::sync::Arc;

use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::{Norm, Spec};
use crate::cpu::{Disjoint, Workers, math, node, vectorized};

#[derive(Clone)]
pub struct ByRow {
    pub(super) spec: Arc<Spec>,
    pub workers: Arc<Workers>,
}

impl Norm for ByRow {
    fn apply(&self, x: &Array) -> Result<Array> {
        let Self { spec, workers } = self.clone();
        let [normed] = node([x], [(x.shape(), Dtype::Float32)], move |[x], [normed]| {
            let (x, width) = (x.read(), spec.weight.len());
            workers.fill_rows(normed.write(), width, |token, normed| {
                normed.copy_from_slice(&x[token * width..][..width]);
                vectorized!(|_simd| spec.normalise(normed));
            });
        })?;
        Ok(normed)
    }

    fn add_and_apply(&self, x: &Array, delta: &Array) -> Result<[Array; 2]> {
        let Self { spec, workers } = self.clone();
        node([x, delta], [(x.shape(), Dtype::Float32); 2], move |[x, delta], [sum, normed]| {
            let (x, delta, width) = (x.read::<f32>(), delta.read::<f32>(), spec.weight.len());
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
                    spec.normalise(normed);
                });
            });
        })
    }
}

impl Spec {
    #[inline(always)]
    fn normalise(&self, row: &mut [f32]) {
        let Some(bias) = &self.bias else { return math::rms_norm(row, &self.weight, self.eps) };
        let mean = math::sum(row) / row.len() as f32;
        row.iter_mut().for_each(|value| *value -= mean);
        math::rms_norm(row, &self.weight, self.eps);
        row.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
    }
}
