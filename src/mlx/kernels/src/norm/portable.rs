use anyhow::Result;
use mlx_rs::{Array, fast};

use super::{Norm, Spec};
use crate::Backend;

pub struct Builtin {
    weight: Array,
    bias: Option<Array>,
    eps: f32,
}

impl Builtin {
    pub(super) fn new(backend: &Backend, spec: &Spec) -> Result<Self> {
        let bias = spec.bias.as_ref().map(|bias| backend.norm_weight(bias)).transpose()?;
        Ok(Self { weight: backend.norm_weight(&spec.weight)?, bias, eps: spec.eps })
    }
}

impl Norm for Builtin {
    fn apply(&self, x: &Array) -> Result<Array> {
        let normed = match &self.bias {
            Some(bias) => fast::layer_norm(x, &self.weight, bias, self.eps)?,
            None => fast::rms_norm(x, Some(&self.weight), self.eps)?,
        };
        Ok(normed.as_dtype(x.dtype())?)
    }

    fn add_and_apply(&self, x: &Array, delta: &Array) -> Result<[Array; 2]> {
        let sum = x.add(delta)?;
        let normed = self.apply(&sum)?;
        Ok([sum, normed])
    }
}
