//! A causal convolution over each channel. A slot keeps a sequence's last inputs, in f32.
//!
//! The inputs of draft tokens follow them, so replaying accepted tokens only moves the read offset.

mod cpu;
mod cuda;
mod metal;
mod portable;

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype};
use slabserve_core::StateKind;

use crate::backend::Kernels;
use crate::tensor::dims;
use crate::{Backend, Batch, Slab, Stateful};

/// The CUDA version reads a row's state only for its first tile of tokens.
pub const MAX_TAPS: usize = 16;

#[derive(Clone, Debug)]
pub struct ConvSpec {
    pub channels: usize,
    /// `[taps][channels]`. The last tap multiplies the current token.
    pub weights: Vec<f32>,
    /// `[channels]`.
    pub bias: Vec<f32>,
    pub form: ConvForm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConvForm {
    /// `silu(conv(x))`, where `x` is the input's first `channels` columns.
    Silu,
    /// `c * conv(b * x)`, where the input is `b`, `c` and `x` side by side.
    Gated,
}

pub struct Conv {
    backend: Backend,
    version: Box<dyn ConvKernel>,
    /// The shape of one slot: `[taps - 1 + draft room, channels]`, oldest first.
    state: [usize; 2],
    columns: usize,
}

trait ConvKernel {
    fn apply(&self, input: &Array, batch: &Batch, slab: &mut Slab) -> Result<Array>;
}

impl Backend {
    pub fn conv(&self, spec: ConvSpec) -> Result<Conv> {
        let (channels, taps) = (spec.channels, spec.taps());
        ensure!(
            (2..=MAX_TAPS).contains(&taps),
            "a convolution needs 2 to {MAX_TAPS} taps, not {taps}"
        );
        ensure!(spec.bias.len() == channels, "a convolution needs a bias for each channel");
        let columns = channels * if spec.form == ConvForm::Gated { 3 } else { 1 };
        let version: Box<dyn ConvKernel> = match &self.kernels {
            Kernels::Portable if self.metal.is_some() => {
                Box::new(metal::ByChannel::new(self, spec)?)
            }
            Kernels::Portable => Box::new(portable::Windows::new(self, spec)?),
            Kernels::Cuda(_) => Box::new(cuda::Tiles::new(self, &spec)?),
            Kernels::Cpu(workers) => Box::new(cpu::Rows {
                spec: spec.into(),
                workers: workers.clone(),
                room: self.draft_room,
            }),
        };
        Ok(Conv {
            backend: self.clone(),
            version,
            state: [taps - 1 + self.draft_room, channels],
            columns,
        })
    }
}

impl Conv {
    /// `[tokens, columns]` to `[tokens, channels]`. The output for padding tokens is arbitrary.
    pub fn apply(&self, input: &Array, batch: &Batch, slab: &mut Slab) -> Result<Array> {
        let fits = input.dim(0) as usize == batch.tokens() && input.dim(1) as usize >= self.columns;
        ensure!(fits, "cannot convolve {:?}", input.shape());
        self.version.apply(input, batch, slab)
    }
}

impl Stateful for Conv {
    fn kind(&self) -> StateKind {
        StateKind::Recurrent
    }

    fn unit_bytes(&self) -> usize {
        self.state[0] * self.state[1] * size_of::<f32>()
    }

    fn new_slab(&self, slots: usize) -> Result<Slab> {
        self.backend.slab(slots, &dims([slots, self.state[0], self.state[1]]), Dtype::Float32)
    }
}

impl ConvSpec {
    fn taps(&self) -> usize {
        self.weights.len() / self.channels
    }
}
