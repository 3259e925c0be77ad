use anyhow::Result;
use mlx_rs::{Array, fast};

use super::Norm;
use crate::Backend;

pub struct RmsNorm {
    weight: Array,
    eps: f32,
}

impl RmsNorm {
    pub fn new(backend: &Backend, weight: &[f32], eps: f32) -> Result<Self> {
        Ok(Self { weight: backend.vector(weight, backend.activations())?, eps })
    }
}

impl Norm for RmsNorm {
    fn apply(&self, x: &Array) -> Result<Array> {
        Ok(fast::rms_norm(x, Some(&self.weight), self.eps)?)
    }

    fn add_and_apply(&self, x: &Array, delta: &Array) -> Result<[Array; 2]> {
        let sum = x.add(delta)?;
        let normed = self.apply(&sum)?;
        Ok([sum, normed])
    }
}
