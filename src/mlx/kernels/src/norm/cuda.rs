use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype};

use super::Norm;
use crate::Backend;
use crate::cuda::{Kernel, Source};

pub struct RmsNorm {
    weight: Array,
    alone: Kernel<3, 2>,
    after_adding: Kernel<3, 2>,
}

impl RmsNorm {
    pub fn new(backend: &Backend, weight: &[f32], eps: f32) -> Result<Self> {
        let kernel = |adds: bool| {
            Kernel::new(Source {
                name: "rms_norm",
                code: include_str!("cuda.cu"),
                float: backend.float(),
                threads: weight.len().div_ceil(8).next_multiple_of(32).min(512),
                constants: &[
                    format!("WIDTH = {}", weight.len()),
                    format!("EPS = {eps:e}"),
                    format!("ADDS = {adds}"),
                ],
                ..Source::default()
            })
        };
        Ok(Self {
            weight: backend.vector(weight, Dtype::Float32)?,
            alone: kernel(false)?,
            after_adding: kernel(true)?,
        })
    }

    fn launch(&self, kernel: &Kernel<3, 2>, x: &Array, delta: &Array) -> Result<[Array; 2]> {
        ensure!(
            x.shape() == delta.shape() && x.shape()[1..] == *self.weight.shape(),
            "cannot normalise {:?}",
            x.shape()
        );
        kernel.launch([x.dim(0) as usize, 1], [x, delta, &self.weight], [(x.shape(), x.dtype()); 2])
    }
}

impl Norm for RmsNorm {
    fn apply(&self, x: &Array) -> Result<Array> {
        self.launch(&self.alone, x, x).map(|[_, normed]| normed)
    }

    fn add_and_apply(&self, x: &Array, delta: &Array) -> Result<[Array; 2]> {
        self.launch(&self.after_adding, x, delta)
    }
}
