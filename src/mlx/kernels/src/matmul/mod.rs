//! A weight matrix, used as a projection or as an embedding table.

mod cpu;
mod cuda;
mod portable;

use std::sync::Arc;

use anyhow::{Result, ensure};
pub(crate) use cpu::Panels;
use mlx_rs::Array;
pub(crate) use portable::stack;

use crate::backend::Kernels;
use crate::cpu::with_stored;
use crate::{Backend, Tensor};

pub trait Matrix {
    /// `[tokens, inputs]` to `[tokens, outputs]`: `x · Wᵀ + bias`.
    fn apply(&self, x: &Array) -> Result<Array>;

    /// `[tokens]` of u32 to `[tokens, inputs]`: those rows of `W`.
    fn rows(&self, ids: &Array) -> Result<Array>;
}

impl Backend {
    /// Stacks `parts`, each `[outputs, inputs]`, so that one product serves them all.
    pub fn matrix(&self, parts: &[Tensor], bias: Option<Vec<f32>>) -> Result<Box<dyn Matrix>> {
        let same_inputs =
            |part: &Tensor| part.shape.len() == 2 && part.shape[1] == parts[0].shape[1];
        ensure!(!parts.is_empty() && parts.iter().all(same_inputs), "these matrices do not stack");
        Ok(match &self.kernels {
            Kernels::Cpu(workers) => with_stored!(parts[0].float, |W| {
                Box::new(Arc::new(Panels::<W>::load(parts, bias, workers.clone())?))
            }),
            Kernels::Cuda(_) => cuda::speed_up(self, portable::Dense::load(self, parts, bias)?)?,
            Kernels::Portable => Box::new(portable::Dense::load(self, parts, bias)?),
        })
    }
}
