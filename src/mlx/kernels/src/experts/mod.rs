//! A mixture of gated MLPs, of which each token uses the few that its router scores highest.

mod cpu;
mod portable;
mod routing;

use anyhow::Result;
use mlx_rs::Array;
pub use routing::{Routing, SigmoidScores};

use crate::backend::Kernels;
use crate::cpu::with_stored;
use crate::{Activation, Backend, Tensor};

pub trait Experts {
    /// `[tokens, hidden]` and the router's `[tokens, experts]` logits, to `[tokens, hidden]`.
    fn apply(&self, x: &Array, logits: &Array) -> Result<Array>;
}

/// `gate` and `up` are `[width, hidden]`; `down` is `[hidden, width]`. For an interleaved
/// activation, `gate` and `up` are the halves of one matrix whose rows alternate.
#[derive(Clone, Debug)]
pub struct Expert {
    pub gate: Tensor,
    pub up: Tensor,
    pub down: Tensor,
    /// Of `gate` and `up` together, and of `down`. All experts have them, or none has.
    pub biases: Option<[Vec<f32>; 2]>,
}

impl Backend {
    pub fn experts(
        &self,
        experts: &[Expert],
        routing: Routing,
        activation: Activation,
    ) -> Result<Box<dyn Experts>> {
        routing.ensure_fits(experts.len())?;
        Ok(match &self.kernels {
            Kernels::Cpu(workers) => with_stored!(experts[0].gate.float, |W| {
                Box::new(cpu::ByExpert::<W>::load(experts, routing, activation, workers)?)
            }),
            // On a GPU, MLX has a grouped product for tokens that are sorted by expert.
            _ => Box::new(portable::Stacked::load(self, experts, routing, activation)?),
        })
    }
}
