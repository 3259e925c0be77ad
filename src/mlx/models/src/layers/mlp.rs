use anyhow::Result;
use mlx_rs::Array;
use slabserve_kernels::{Gate, Matrix};

use crate::model::{Layer, Step};
use crate::weights::{Projection, Weights};

/// `down(silu(gate(x)) * up(x))`.
pub struct GatedMlp {
    gate_up_proj: Box<dyn Matrix>,
    activation: Box<dyn Gate>,
    down_proj: Box<dyn Matrix>,
}

impl Layer for GatedMlp {
    fn forward(&self, x: &Array, _: &mut Step) -> Result<Array> {
        self.down_proj.apply(&self.activation.apply(&self.gate_up_proj.apply(x)?)?)
    }
}

impl GatedMlp {
    pub const USUAL_NAMES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

    pub fn load(
        weights: &Weights,
        names: [&str; 3],
        hidden: usize,
        width: usize,
        biased: bool,
    ) -> Result<Box<dyn Layer>> {
        let widen = |name| weights.projection(name, [width, hidden], biased);
        Self::of_parts(
            weights,
            &[widen(names[0])?, widen(names[1])?],
            weights.projection(names[2], [hidden, width], biased)?,
        )
    }

    pub fn of_parts(
        weights: &Weights,
        gate_and_up: &[Projection],
        down: Projection,
    ) -> Result<Box<dyn Layer>> {
        Ok(Box::new(Self {
            gate_up_proj: weights.fuse(gate_and_up)?,
            activation: weights.backend.swiglu(down.weight.shape[1])?,
            down_proj: weights.fuse(&[down])?,
        }))
    }
}
