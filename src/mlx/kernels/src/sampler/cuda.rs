use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::{Draw, Version};
use crate::cuda::{Kernel, Source};
use crate::tensor::dims;
use crate::{Backend, Float};

pub struct Bisecting {
    backend: Backend,
    kernel: Kernel<2, 1>,
}

impl Bisecting {
    pub fn new(backend: &Backend, vocabulary: usize) -> Result<Self> {
        // How many of an f32's leading bits a logit can differ in.
        let bits = match backend.float() {
            Float::F32 => 32,
            Float::Bf16 => 16,
            Float::F16 => 19,
        };
        let kernel = Kernel::new(Source {
            name: "sample",
            code: include_str!("cuda.cu"),
            float: backend.float(),
            threads: 1024,
            constants: &[
                format!("VOCABULARY = {vocabulary}"),
                format!("SIGNIFICANT_BITS = {bits}"),
            ],
            ..Source::default()
        })?;
        Ok(Self { backend: backend.clone(), kernel })
    }
}

impl Version for Bisecting {
    fn records(&self, logits: &Array, draws: &[Draw], width: usize) -> Result<Array> {
        let table =
            self.backend.upload(&[&[width as u32], bytemuck::cast_slice(draws)].concat())?;
        let output = (&dims([draws.len() * width])[..], Dtype::Uint32);
        self.kernel.launch([draws.len(), 1], [logits, &table], [output]).map(|[records]| records)
    }
}
