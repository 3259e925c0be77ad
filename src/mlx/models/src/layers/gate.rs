use anyhow::Result;
use mlx_rs::Array;
use slabserve_kernels::{AdapterChoices, SigmoidGate};

use super::Linear;
use crate::weights::Weights;

/// Multiplies a layer's output by the sigmoid of a projection of its input.
pub struct OutputGate {
    projection: Linear,
    gate: SigmoidGate,
}

impl OutputGate {
    pub fn new(weights: &Weights, projection: Linear) -> Result<Self> {
        Ok(Self { projection, gate: weights.backend.sigmoid_gate()? })
    }

    pub fn apply(&self, input: &Array, output: &Array, adapters: &AdapterChoices) -> Result<Array> {
        self.gate.apply(output, &self.projection.apply(input, adapters)?)
    }
}
