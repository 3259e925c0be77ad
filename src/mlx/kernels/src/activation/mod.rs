//! Element-wise operations: the activation of a feed-forward layer here, the others in `scale.rs`.

mod cpu;
mod cuda;
mod portable;
mod scale;

use anyhow::Result;
use mlx_rs::Array;
pub use scale::{QueryScale, Scale};

use crate::Backend;
use crate::backend::Kernels;

pub trait ActivationOp {
    fn kind(&self) -> Activation;

    /// `[tokens, width]`, or twice as wide if the activation is gated, to `[tokens, width]`.
    fn apply(&self, x: &Array) -> Result<Array>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `function(x)`.
    Plain(ActivationFn),
    /// `cap * tanh(x / cap)`.
    Capped(f32),
    /// `function(gate) * up`, of a row that has all gates and then all values.
    Gated(ActivationFn),
    /// gpt-oss's `gate * sigmoid(steepness * gate) * (up + 1)`, with `gate` at most `limit` and
    /// `up` within it. In an `interleaved` row, gates and values alternate.
    Clamped { steepness: f32, limit: f32, interleaved: bool },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ActivationFn {
    Silu,
    Gelu,
    /// GELU's approximation by `tanh`.
    GeluTanh,
    /// The square of ReLU.
    SquaredRelu,
}

impl Activation {
    pub const SWIGLU: Self = Self::Gated(ActivationFn::Silu);

    /// How many inputs make `width` outputs.
    pub fn inputs(self, width: usize) -> usize {
        if let Self::Plain(_) | Self::Capped(_) = self { width } else { 2 * width }
    }
}

impl Backend {
    pub fn activation(
        &self,
        activation: Activation,
        width: usize,
    ) -> Result<Box<dyn ActivationOp>> {
        Ok(match &self.kernels {
            Kernels::Portable => Box::new(portable::Composed::new(self, activation)),
            Kernels::Cuda(_) => Box::new(cuda::Fused::new(self.float(), activation, width)?),
            Kernels::Cpu(workers) => {
                Box::new(cpu::ByRow { activation, width, workers: workers.clone() })
            }
        })
    }

    /// `silu(gate) * up`.
    pub fn swiglu(&self, width: usize) -> Result<Box<dyn ActivationOp>> {
        self.activation(Activation::SWIGLU, width)
    }
}
