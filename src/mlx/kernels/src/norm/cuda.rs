use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype};

use super::Norm;
use crate::Backend;
use crate::cuda::{Kernel, Source};

pub struct RmsNorm {
    weight: Array,
    /// Stands for a `delta` of zero.
    nothing: Array,
    kernel: Kernel<4, 2>,
}

impl RmsNorm {
    pub fn new(backend: &Backend, weight: &[f32], eps: f32) -> Result<Self> {
        let kernel = Kernel::new(Source {
            name: "rms_norm",
            code: include_str!("cuda.cu"),
            float: backend.float(),
            threads: weight.len().div_ceil(8).next_multiple_of(32).min(512),
            constants: &[format!("WIDTH = {}", weight.len()), format!("EPS = {eps:e}")],
            ..Source::default()
        })?;
        let nothing = backend.vector(&[0.0; 8], backend.activations())?;
        Ok(Self { weight: backend.vector(weight, Dtype::Float32)?, nothing, kernel })
    }

    fn launch(&self, x: &Array, delta: &Array) -> Result<[Array; 2]> {
        ensure!(x.shape()[1..] == *self.weight.shape(), "cannot normalise {:?}", x.shape());
        self.kernel.launch(
            [x.dim(0) as usize, 1],
            [x, delta, &self.nothing, &self.weight],
            [(x.shape(), x.dtype()); 2],
        )
    }
}

impl Norm for RmsNorm {
    fn apply(&self, x: &Array) -> Result<Array> {
        self.launch(x, &self.nothing).map(|[_, normed]| normed)
    }

    fn add_and_apply(&self, x: &Array, delta: &Array) -> Result<[Array; 2]> {
        ensure!(x.shape() == delta.shape(), "cannot add {:?} to {:?}", delta.shape(), x.shape());
        self.launch(x, delta)
    }
}
