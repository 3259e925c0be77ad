use std::sync::Arc;

use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::Gate;
use crate::cpu::{Workers, math, node, vectorized};

pub struct SwiGlu(pub Arc<Workers>);

impl Gate for SwiGlu {
    fn apply(&self, gate_and_up: &Array) -> Result<Array> {
        let workers = self.0.clone();
        let shape = [gate_and_up.dim(0), gate_and_up.dim(1) / 2];
        let [gated] = node([gate_and_up], [(&shape, Dtype::Float32)], move |[both], [gated]| {
            let (both, width) = (both.read::<f32>(), shape[1] as usize);
            workers.fill_rows(gated.write(), width, |token, gated: &mut [f32]| {
                vectorized!(|_simd| math::swiglu(gated, &both[token * 2 * width..][..2 * width]));
            });
        })?;
        Ok(gated)
    }
}
