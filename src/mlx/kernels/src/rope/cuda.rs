use anyhow::Result;
use mlx_rs::{Array, Dtype};
use slabserve_core::MropePosition;

use super::Rope;
use crate::Backend;
use crate::cuda::{Kernel, Source};
use crate::tensor::dims;

pub struct Angles {
    backend: Backend,
    frequencies: Array,
    axes: Array,
    kernel: Kernel<3, 1>,
}

impl Angles {
    pub fn new(backend: &Backend, axes: &[usize], frequencies: &[f32], gain: f32) -> Result<Self> {
        let axes = backend.upload(&Vec::from_iter(axes.iter().map(|&axis| axis as u32)))?;
        axes.eval()?;
        let kernel = Kernel::new(Source {
            name: "rope",
            code: include_str!("cuda.cu"),
            threads: 64,
            constants: &[format!("GAIN = {gain:e}")],
            ..Source::default()
        })?;
        let frequencies = backend.vector(frequencies, Dtype::Float32)?;
        Ok(Self { backend: backend.clone(), frequencies, axes, kernel })
    }
}

impl Rope for Angles {
    fn rotations_at(&self, rope_positions: &[MropePosition]) -> Result<Array> {
        let (tokens, count) = (rope_positions.len(), self.frequencies.size());
        let inputs =
            [&self.backend.upload(rope_positions.as_flattened())?, &self.frequencies, &self.axes];
        let output = (&dims([tokens, 2, count])[..], Dtype::Float32);
        self.kernel.launch_with([tokens, 1], inputs, [output], &[count]).map(|[it]| it)
    }
}
