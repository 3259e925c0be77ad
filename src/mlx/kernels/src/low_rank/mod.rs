//! Adds LoRA updates (arXiv 2106.09685) to a matmul's result. Each token may have its own adapter.
//!
//! This runs after the base matmul and never reads its weights, so those may be in any format.

mod choices;
mod cpu;
mod cuda;
mod portable;

use std::ops::Range;

use anyhow::{Result, ensure};
pub use choices::AdapterChoices;
use mlx_rs::Array;

use crate::backend::Kernels;
use crate::cpu::with_stored;
use crate::cuda::Card;
use crate::matmul::stack;
use crate::tensor::dims;
use crate::{ActivationOp, Backend, Float, Origin, Tensor};

/// One adapter's change to one projection: `scale · x · downᵀ · upᵀ`.
pub struct Update {
    /// `[rank, inputs]`.
    pub down: Tensor,
    pub scale: f32,
    /// Runs of `up`, each `[outputs, rank]` and with its first output in a fused matmul.
    pub ups: Vec<(usize, Tensor)>,
}

/// Every adapter's updates to one matmul. They are kept in the model's float type.
pub struct LowRank {
    kernel: Box<dyn LoraKernel>,
    /// Whether each adapter has an update to this matmul.
    updates: Vec<bool>,
    shape: [usize; 2],
}

trait LoraKernel {
    fn add(&self, x: &Array, y: &Array, choices: &AdapterChoices) -> Result<Array>;

    /// A kernel may fuse the two, but gives the same bits.
    fn add_activated(
        &self,
        x: &Array,
        y: &Array,
        choices: &AdapterChoices,
        activation: &dyn ActivationOp,
    ) -> Result<Array> {
        activation.apply(&self.add(x, y, choices)?)
    }
}

impl LowRank {
    /// Whether any of these tokens has an update here.
    pub fn applies_to(&self, choices: &AdapterChoices) -> bool {
        choices.adapters().any(|adapter| self.updates.get(adapter) == Some(&true))
    }

    /// Adds the updates to `y`, the base matmul's result for `x`. Tokens without one keep
    /// their bits.
    pub fn add(&self, x: &Array, y: Array, choices: &AdapterChoices) -> Result<Array> {
        if !self.applies_to(choices) {
            return Ok(y);
        }
        self.check_shapes(x, &y, choices)?;
        self.kernel.add(x, &y, choices)
    }

    /// The activation of [`Self::add`]'s result.
    pub fn add_activated(
        &self,
        x: &Array,
        y: &Array,
        choices: &AdapterChoices,
        activation: &dyn ActivationOp,
    ) -> Result<Array> {
        self.check_shapes(x, y, choices)?;
        self.kernel.add_activated(x, y, choices, activation)
    }

    fn check_shapes(&self, x: &Array, y: &Array, choices: &AdapterChoices) -> Result<()> {
        let ([outputs, inputs], tokens) = (self.shape, choices.tokens());
        let fits = x.shape() == dims([tokens, inputs]) && y.shape() == dims([tokens, outputs]);
        ensure!(fits, "cannot adapt {:?} to {:?}", x.shape(), y.shape());
        Ok(())
    }
}

impl Backend {
    /// Loads the updates to a matrix of `[outputs, inputs]`. `adapters` are in the order
    /// of their ids.
    pub fn low_rank(&self, shape: [usize; 2], adapters: &[Vec<Update>]) -> Result<LowRank> {
        let read = |multiple| -> Result<Vec<_>> {
            adapters.iter().map(|updates| Factors::read(shape, updates, multiple)).collect()
        };
        let kernel: Box<dyn LoraKernel> = match &self.kernels {
            Kernels::Cpu(workers) => with_stored!(self.float(), |W| {
                Box::new(cpu::Panels::<W>::new(shape, &read(1)?, workers.clone()))
            }),
            Kernels::Cuda(_) if Card::get()?.arch >= Card::AMPERE => {
                Box::new(cuda::TensorCores::load(self, shape, &read(cuda::RANK_MULTIPLE)?)?)
            }
            _ => Box::new(portable::Grouped::load(self, shape, &read(1)?)?),
        };
        Ok(LowRank { kernel, updates: adapters.iter().map(|it| !it.is_empty()).collect(), shape })
    }
}

/// All of one adapter's updates to a matmul, with their ranks side by side.
#[derive(Default)]
struct Factors {
    /// `[ranks, inputs]`.
    down: Vec<f32>,
    /// The scale of each rank.
    scales: Vec<f32>,
    spans: Vec<Span>,
}

/// Some outputs, and the ranks that they read.
struct Span {
    outputs: Range<usize>,
    ranks: Range<usize>,
    /// `[outputs, ranks]`.
    up: Vec<f32>,
}

impl Factors {
    /// Pads each update's rank with zeros to a `multiple`.
    fn read([outputs, inputs]: [usize; 2], updates: &[Update], multiple: usize) -> Result<Self> {
        let (mut all, mut updated) = (Self::default(), vec![false; outputs]);
        for Update { down, scale, ups } in updates {
            let (rank, first_rank) = (down.shape[0], all.scales.len());
            ensure!(rank > 0 && down.shape == [rank, inputs], "an update has other inputs");
            let ranks = first_rank..first_rank + rank.next_multiple_of(multiple);
            all.down.extend(down.to_f32()?);
            all.down.resize(ranks.end * inputs, 0.0);
            all.scales.resize(ranks.end, *scale);
            for (first, tensor) in ups {
                let outputs = *first..first + tensor.shape[0];
                let is_free = updated.get(outputs.clone()).is_some_and(|it| !it.contains(&true));
                ensure!(is_free && tensor.shape[1..] == [rank], "an update has other outputs");
                updated[outputs.clone()].fill(true);
                let mut up = vec![0.0; outputs.len() * ranks.len()];
                for (padded, row) in up.chunks_mut(ranks.len()).zip(tensor.to_f32()?.chunks(rank)) {
                    padded[..rank].copy_from_slice(row);
                }
                all.spans.push(Span { outputs, ranks: ranks.clone(), up });
            }
        }
        Ok(all)
    }
}

/// Uploads rows of this width to the device, in the model's float type.
fn on_device(backend: &Backend, values: &[f32], width: usize) -> Result<Array> {
    let origin = Origin::Memory { bytes: bytemuck::cast_slice(values).to_vec().into(), offset: 0 };
    let shape = vec![values.len() / width, width];
    stack(backend, &[Tensor { shape, float: Float::F32, origin }])
}
