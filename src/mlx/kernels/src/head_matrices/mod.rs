//! A small matrix for each attention head, which takes that head to or from a latent.

mod cpu;
mod cuda;
mod portable;

use anyhow::{Result, ensure};
use mlx_rs::Array;

use crate::backend::Kernels;
use crate::cpu::with_stored;
use crate::{Backend, Tensor};

pub trait HeadMatrices {
    /// `[tokens, heads, inputs]` to `[tokens, heads * outputs]`.
    fn apply(&self, x: &Array) -> Result<Array>;
}

/// The matrices, which are kept as floats. One that is transposed could not stay quantised, since
/// its groups would run along its outputs.
pub struct HeadWeights {
    /// One for each head, `[outputs, inputs]`.
    pub tensors: Vec<Tensor>,
    /// Whether the tensors are `[inputs, outputs]` instead.
    pub transposed: bool,
}

impl Backend {
    pub fn head_matrices(&self, weights: &HeadWeights) -> Result<Box<dyn HeadMatrices>> {
        let HeadWeights { tensors, .. } = weights;
        let is_alike = |it: &Tensor| it.shape.len() == 2 && it.shape == tensors[0].shape;
        ensure!(!tensors.is_empty() && tensors.iter().all(is_alike), "heads need one shape");
        Ok(match &self.kernels {
            Kernels::Cpu(workers) => with_stored!(self.float(), |W| {
                Box::new(cpu::Panels::<W>::load(weights, workers.clone())?)
            }),
            Kernels::Cuda(_) => Box::new(cuda::Stacked::load(self, weights)?),
            Kernels::Portable => Box::new(portable::Batched::load(self, weights)?),
        })
    }
}

impl HeadWeights {
    /// Heads, outputs and inputs.
    pub fn shape(&self) -> [usize; 3] {
        let (shape, flip) = (&self.tensors[0].shape, usize::from(self.transposed));
        [self.tensors.len(), shape[flip], shape[1 - flip]]
    }
}
