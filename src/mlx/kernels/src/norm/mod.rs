//! RMS normalisation, fused with the residual addition that comes before it.

mod cpu;
mod cuda;
mod portable;

use anyhow::Result;
use mlx_rs::Array;

use crate::Backend;
use crate::backend::Kernels;

/// Every array is `[tokens, hidden]`.
pub trait Norm {
    fn apply(&self, x: &Array) -> Result<Array>;

    /// `x + delta`, and that sum normalised.
    fn add_and_apply(&self, x: &Array, delta: &Array) -> Result<[Array; 2]>;
}

impl Backend {
    pub fn rms_norm(&self, weight: Vec<f32>, eps: f32) -> Result<Box<dyn Norm>> {
        Ok(match &self.kernels {
            Kernels::Portable => Box::new(portable::RmsNorm::new(self, &weight, eps)?),
            Kernels::Cuda(_) => Box::new(cuda::RmsNorm::new(self, &weight, eps)?),
            Kernels::Cpu(workers) => {
                Box::new(cpu::RmsNorm { weight: weight.into(), eps, workers: workers.clone() })
            }
        })
    }
}
