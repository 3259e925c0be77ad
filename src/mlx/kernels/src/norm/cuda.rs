use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype};

use super::{Norm, Spec};
use crate::Backend;
use crate::cuda::{Kernel, Source};

pub struct Fused {
    width: i32,
    /// The weight, followed by the bias if there is one.
    weight: Array,
    /// A placeholder that is passed as `delta` when there is nothing to add.
    nothing: Array,
    kernel: Kernel<4, 2>,
}

impl Fused {
    pub(super) fn new(backend: &Backend, Spec { weight, bias, eps }: &Spec) -> Result<Self> {
        let kernel = Kernel::new(Source {
            name: "norm",
            code: include_str!("cuda.cu"),
            float: backend.float(),
            threads: weight.len().div_ceil(8).next_multiple_of(32).min(512),
            constants: &[
                format!("WIDTH = {}", weight.len()),
                format!("EPS = {eps:e}"),
                format!("CENTRES = {}", bias.is_some()),
            ],
            starts_early: true,
            ..Source::default()
        })?;
        let nothing = backend.vector(&[0.0; 8], backend.activations())?;
        let both = [weight, bias.as_deref().unwrap_or_default()].concat();
        let (width, weight) = (weight.len() as i32, backend.vector(&both, Dtype::Float32)?);
        Ok(Self { width, weight, nothing, kernel })
    }

    fn launch(&self, x: &Array, delta: &Array) -> Result<[Array; 2]> {
        ensure!(x.shape()[1..] == [self.width], "cannot normalise {:?}", x.shape());
        self.kernel.launch(
            [x.dim(0) as usize, 1],
            [x, delta, &self.nothing, &self.weight],
            [(x.shape(), x.dtype()); 2],
        )
    }
}

impl Norm for Fused {
    fn apply(&self, x: &Array) -> Result<Array> {
        self.launch(x, &self.nothing).map(|[_, normed]| normed)
    }

    fn add_and_apply(&self, x: &Array, delta: &Array) -> Result<[Array; 2]> {
        ensure!(x.shape() == delta.shape(), "cannot add {:?} to {:?}", delta.shape(), x.shape());
        self.launch(x, delta)
    }
}
