//! A weight matrix, used as a projection or as an embedding table.

mod cpu;
pub(crate) mod cuda;
mod factors;
mod floats;
mod fp8;
mod integer;
mod packed;
mod portable;
mod reading;
mod sorted;

use anyhow::{Result, bail, ensure};
pub(crate) use cpu::{CpuMatmul, product};
use mlx_rs::Array;
pub(crate) use packed::Packed;
pub(crate) use portable::stack;
pub(crate) use sorted::upload_order;

use crate::backend::Kernels;
use crate::cuda::Card;
use crate::{ActivationOp, Backend, Concat, Tensor};

pub trait Matrix {
    /// `[tokens, inputs]` to `[tokens, outputs]`: `x · Wᵀ + bias`.
    fn apply(&self, x: &Array) -> Result<Array>;

    /// Like `apply`, for where a small error is costly: a kernel that rounds `x` to whole
    /// numbers corrects for that. FP8 tensor cores do not, as in vLLM.
    fn apply_finely(&self, x: &Array) -> Result<Array> {
        self.apply(x)
    }

    /// The activation of `apply`'s result. A kernel may fuse the two, but gives the same bits.
    fn apply_activated(&self, x: &Array, activation: &dyn ActivationOp) -> Result<Array> {
        activation.apply(&self.apply(x)?)
    }

    /// `[tokens]` of u32 to `[tokens, inputs]`: those rows of `W`.
    fn rows(&self, ids: &Array) -> Result<Array>;
}

impl Backend {
    /// Stacks `parts`, each `[outputs, inputs]`, so that one matmul serves them all.
    pub fn matrix(&self, parts: &[Tensor], bias: Option<Vec<f32>>) -> Result<Box<dyn Matrix>> {
        let same_inputs =
            |part: &Tensor| part.shape.len() == 2 && part.shape[1] == parts[0].shape[1];
        ensure!(!parts.is_empty() && parts.iter().all(same_inputs), "these matrices do not stack");
        if let Kernels::Cpu(_) = self.kernels {
            // Its kernel joins formats and gathers columns itself.
            return self.one_kernel(parts, bias);
        }
        let load = |(parts, bias): (&[Tensor], _)| -> Result<Box<dyn Matrix>> {
            let matrix = self.one_kernel(parts, bias)?;
            Ok(match parts[0].order() {
                None => matrix,
                Some(order) => Box::new(sorted::Sorted::new(self, matrix, order)?),
            })
        };
        let mut runs = runs_of_one_format(parts, bias).map(load).collect::<Result<Vec<_>>>()?;
        Ok(if runs.len() == 1 {
            runs.remove(0)
        } else {
            Box::new(Mixed { runs, concat: self.concat()? })
        })
    }

    /// The memory that a matrix or a stack of them takes once it has loaded.
    pub fn matrix_bytes(&self, tensor: &Tensor) -> usize {
        let width = tensor.width();
        let row_bytes = match (&self.kernels, tensor.format()) {
            (Kernels::Cpu(_), None) => width * tensor.float.bytes(),
            (_, None) => width * self.float().bytes(),
            (Kernels::Cpu(_), Some(format)) => cpu::row_bytes(format, width),
            (Kernels::Cuda(_), format) => cuda::Layout::new(self, format, width).row_bytes(),
            (_, Some(format)) => Packed::row_bytes(self, format, width),
        };
        (tensor.element_count() / width).saturating_mul(row_bytes)
    }

    fn one_kernel(&self, parts: &[Tensor], bias: Option<Vec<f32>>) -> Result<Box<dyn Matrix>> {
        Ok(match (&self.kernels, parts[0].scheme()) {
            (Kernels::Cpu(workers), _) => Box::new(cpu::InGraph {
                product: product(parts, bias, workers)?,
                workers: workers.clone(),
            }),
            // Before Ampere we have no kernel on tensor cores, and MLX's are many times faster.
            (Kernels::Cuda(_), None) if Card::get()?.arch < Card::AMPERE => {
                Box::new(portable::Dense::load(self, parts, bias)?)
            }
            (Kernels::Cuda(_), _) => {
                let weights = cuda::Weights::load(self, parts, 1)?;
                Box::new(cuda::Matmul::new(self, weights, bias, cuda::Stacking::None)?)
            }
            (Kernels::Portable, Some(_)) => {
                Box::new(packed::Linear::new(self, Packed::load(self, parts)?, bias)?)
            }
            (Kernels::Portable, None) => Box::new(portable::Dense::load(self, parts, bias)?),
        })
    }
}

/// Groups consecutive parts that have one format and order, each group with its part of the bias. A
/// checkpoint may give more bits to, say, only the value projection.
fn runs_of_one_format(
    parts: &[Tensor],
    mut bias: Option<Vec<f32>>,
) -> impl Iterator<Item = (&[Tensor], Option<Vec<f32>>)> {
    parts.chunk_by(Tensor::stacks_with).map(move |run| {
        let outputs: usize = run.iter().map(|part| part.shape[0]).sum();
        (run, bias.as_mut().map(|bias| bias.drain(..outputs).collect()))
    })
}

/// Matrices in different formats, whose outputs lie side by side.
struct Mixed {
    runs: Vec<Box<dyn Matrix>>,
    concat: Concat,
}

impl Mixed {
    fn join(&self, apply: impl Fn(&dyn Matrix) -> Result<Array>) -> Result<Array> {
        let outputs = self.runs.iter().map(|run| apply(&**run)).collect::<Result<Vec<_>>>()?;
        self.concat.columns(&outputs)
    }
}

impl Matrix for Mixed {
    fn apply(&self, x: &Array) -> Result<Array> {
        self.join(|run| run.apply(x))
    }

    fn apply_finely(&self, x: &Array) -> Result<Array> {
        self.join(|run| run.apply_finely(x))
    }

    fn rows(&self, _: &Array) -> Result<Array> {
        bail!("an embedding must be in one format")
    }
}
