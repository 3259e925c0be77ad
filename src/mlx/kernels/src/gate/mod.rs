//! Element-wise products: the activation of a feed-forward layer here, the others in `scale.rs`.

mod cpu;
mod cuda;
mod portable;
mod scale;

use anyhow::Result;
use mlx_rs::Array;
pub use scale::Scale;

use crate::Backend;
use crate::backend::Kernels;

pub trait Gate {
    /// `[tokens, 2 * width]`, the gate and then the value, to `[tokens, width]`.
    fn apply(&self, gate_and_up: &Array) -> Result<Array>;
}

impl Backend {
    /// `silu(gate) * up`.
    pub fn swiglu(&self, width: usize) -> Result<Box<dyn Gate>> {
        Ok(match &self.kernels {
            Kernels::Portable => Box::new(portable::SwiGlu),
            Kernels::Cuda(_) => Box::new(cuda::SwiGlu::new(self.float(), width)?),
            Kernels::Cpu(workers) => Box::new(cpu::SwiGlu(workers.clone())),
        })
    }
}
