//! RMS and layer normalisation, fused with the residual addition that comes before it.

mod cpu;
mod cuda;
mod portable;

use std::sync::Arc;

use anyhow::{Result, ensure};
use mlx_rs::Array;

use crate::Backend;
use crate::backend::Kernels;

/// Every array is `[tokens, hidden]`.
pub trait Norm {
    fn apply(&self, x: &Array) -> Result<Array>;

    /// `x + delta`, and that sum normalised.
    fn add_and_apply(&self, x: &Array, delta: &Array) -> Result<[Array; 2]>;
}

struct Spec {
    weight: Vec<f32>,
    /// Only a layer norm has one, and it also takes each row's mean off first.
    bias: Option<Vec<f32>>,
    eps: f32,
}

impl Backend {
    pub fn rms_norm(&self, weight: Vec<f32>, eps: f32) -> Result<Box<dyn Norm>> {
        self.norm(Spec { weight, bias: None, eps })
    }

    pub fn layer_norm(
        &self,
        weight: Vec<f32>,
        bias: Option<Vec<f32>>,
        eps: f32,
    ) -> Result<Box<dyn Norm>> {
        let bias = bias.unwrap_or_else(|| vec![0.0; weight.len()]);
        ensure!(bias.len() == weight.len(), "a norm's bias does not fit its weight");
        self.norm(Spec { weight, bias: Some(bias), eps })
    }

    fn norm(&self, spec: Spec) -> Result<Box<dyn Norm>> {
        Ok(match &self.kernels {
            Kernels::Portable => Box::new(portable::Builtin::new(self, &spec)?),
            Kernels::Cuda(_) => Box::new(cuda::Fused::new(self, &spec)?),
            Kernels::Cpu(workers) => {
                Box::new(cpu::ByRow { spec: Arc::new(spec), workers: workers.clone() })
            }
        })
    }
}
