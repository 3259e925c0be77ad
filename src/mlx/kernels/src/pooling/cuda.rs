use std::ops::Range;

use anyhow::Result;
use mlx_rs::Array;

use super::{PoolingKernel, Reduction};
use crate::Backend;
use crate::cuda::{Kernel, Source};
use crate::tensor::dims;

const THREADS: usize = 128;

pub struct BySpan {
    backend: Backend,
    kernel: Kernel<2, 1>,
}

impl BySpan {
    pub fn new(backend: &Backend, reduction: Reduction) -> Result<Self> {
        let kernel = Kernel::new(Source {
            name: "pool",
            code: include_str!("cuda.cu"),
            float: backend.float(),
            threads: THREADS,
            constants: &[format!("IS_MEAN = {}", reduction == Reduction::Mean)],
            takes_width: true,
            ..Source::default()
        })?;
        Ok(Self { backend: backend.clone(), kernel })
    }
}

impl PoolingKernel for BySpan {
    fn apply(&self, x: &Array, spans: &[Range<usize>]) -> Result<Array> {
        let ends = spans.iter().flat_map(|span| [span.start as u32, span.end as u32]);
        let (table, width) = (self.backend.upload(&Vec::from_iter(ends))?, x.dim(1) as usize);
        let output = (&dims([spans.len(), width])[..], x.dtype());
        let blocks = [spans.len(), width.div_ceil(THREADS)];
        self.kernel.launch(blocks, [x, &table], [output]).map(|[pooled]| pooled)
    }
}
