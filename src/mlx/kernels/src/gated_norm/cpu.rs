use std::sync::Arc;

use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::{GatedNorm, GatedNormSpec};
use crate::cpu::{Workers, math, node, vectorized};

#[derive(Clone)]
pub struct GroupNorm {
    pub spec: Arc<GatedNormSpec>,
    pub workers: Arc<Workers>,
}

impl GatedNorm for GroupNorm {
    fn apply(&self, x: &Array, projected: &Array) -> Result<Array> {
        let (Self { spec, workers }, columns) = (self.clone(), projected.dim(1) as usize);
        let [y] =
            node([x, projected], [(x.shape(), Dtype::Float32)], move |[x, projected], [y]| {
                let (x, projected, width) = (x.read(), projected.read(), spec.weight.len());
                workers.fill_rows(y.write(), width, |token, y| {
                    let gates = &projected[token * columns + spec.first_gate_column..][..width];
                    y.copy_from_slice(&x[token * width..][..width]);
                    vectorized!(|_simd| {
                        if spec.gates_first {
                            gate(y, gates);
                        }
                        for (group, weight) in
                            y.chunks_mut(spec.group).zip(spec.weight.chunks(spec.group))
                        {
                            math::rms_norm(group, weight, spec.eps);
                        }
                        if !spec.gates_first {
                            gate(y, gates);
                        }
                    });
                });
            })?;
        Ok(y)
    }
}

#[inline(always)]
fn gate(values: &mut [f32], gates: &[f32]) {
    for (value, &gate) in values.iter_mut().zip(gates) {
        *value *= math::silu(gate);
    }
}
