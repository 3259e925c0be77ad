use anyhow::Result;
use mlx_rs::Array;
use slabserve_kernels::{Gate, Matrix};

use crate::weights::Weights;

/// `down(silu(gate(x)) * up(x))`.
pub struct GatedMlp {
    gate_up_proj: Box<dyn Matrix>,
    activation: Box<dyn Gate>,
    down_proj: Box<dyn Matrix>,
}

impl GatedMlp {
    /// `[tokens, hidden]` in and out.
    pub fn forward(&self, x: &Array) -> Result<Array> {
        self.down_proj.apply(&self.activation.apply(&self.gate_up_proj.apply(x)?)?)
    }

    pub fn load(weights: &Weights, hidden: usize, width: usize, biased: bool) -> Result<Self> {
        Ok(Self {
            gate_up_proj: weights.linear(
                &[("gate_proj", width), ("up_proj", width)],
                hidden,
                biased,
            )?,
            activation: weights.backend.swiglu(width)?,
            down_proj: weights.linear(&[("down_proj", hidden)], width, biased)?,
        })
    }
}
