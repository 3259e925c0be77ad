//! What follows a recurrence: RMS normalisation over groups of columns, and a SiLU gate.

mod cpu;
mod cuda;
mod portable;

use anyhow::{Result, ensure};
use mlx_rs::Array;

use crate::Backend;
use crate::backend::Kernels;

pub trait GatedNorm {
    /// `x` is `[tokens, width]`, as is the result. The gates are columns of `projected`.
    fn apply(&self, x: &Array, projected: &Array) -> Result<Array>;
}

#[derive(Clone, Debug)]
pub struct GatedNormSpec {
    /// `[width]`.
    pub weight: Vec<f32>,
    pub group: usize,
    pub eps: f32,
    pub first_gate_column: usize,
    /// `norm(x * silu(gate))`, where otherwise it is `norm(x) * silu(gate)`.
    pub gates_first: bool,
}

impl Backend {
    pub fn gated_norm(&self, spec: GatedNormSpec) -> Result<Box<dyn GatedNorm>> {
        ensure!(
            spec.weight.len().is_multiple_of(spec.group),
            "a norm's groups do not divide its width"
        );
        Ok(match &self.kernels {
            Kernels::Portable => Box::new(portable::GroupNorm::new(self, spec)?),
            Kernels::Cuda(_) => Box::new(cuda::GroupNorm::new(self, spec)?),
            Kernels::Cpu(workers) => {
                Box::new(cpu::GroupNorm { spec: spec.into(), workers: workers.clone() })
            }
        })
    }
}
