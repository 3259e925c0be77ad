//! A mixture of gated MLPs, of which each token uses the few that its router scores highest.

mod cpu;
mod portable;

use anyhow::{Result, ensure};
use mlx_rs::Array;

use crate::backend::Kernels;
use crate::cpu::with_stored;
use crate::{Backend, Tensor};

pub trait Experts {
    /// `[tokens, hidden]` and the router's `[tokens, experts]` logits, to `[tokens, hidden]`.
    fn apply(&self, x: &Array, logits: &Array) -> Result<Array>;
}

/// `gate` and `up` are `[width, hidden]`; `down` is `[hidden, width]`.
#[derive(Clone, Debug)]
pub struct Expert {
    pub gate: Tensor,
    pub up: Tensor,
    pub down: Tensor,
}

#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub chosen: usize,
    /// The softmax is over the chosen experts, not over all.
    pub renormalises: bool,
}

impl Backend {
    pub fn experts(&self, experts: &[Expert], routing: Routing) -> Result<Box<dyn Experts>> {
        let (chosen, count) = (routing.chosen, experts.len());
        ensure!((1..=count).contains(&chosen), "a token cannot use {chosen} of {count} experts");
        Ok(match &self.kernels {
            Kernels::Cpu(workers) => with_stored!(experts[0].gate.float, |W| {
                Box::new(cpu::ByExpert::<W>::load(experts, routing, workers)?)
            }),
            // On a GPU, MLX has a grouped product for tokens that are sorted by expert.
            _ => Box::new(portable::Stacked::load(self, experts, routing)?),
        })
    }
}
