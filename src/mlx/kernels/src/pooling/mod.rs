//! Reduces each span of a step's tokens to one row, and brings such rows to the host.

mod cpu;
mod cuda;
mod portable;

use std::ops::Range;

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype};

use crate::Backend;
use crate::backend::{Download, Kernels};

pub struct Pooling(Box<dyn PoolingKernel>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Mean,
    Max,
}

/// Rows on their way to the host.
pub struct PendingRows {
    words: Download,
    width: usize,
}

trait PoolingKernel {
    fn apply(&self, x: &Array, spans: &[Range<usize>]) -> Result<Array>;
}

impl Backend {
    pub fn pooling(&self, reduction: Reduction) -> Result<Pooling> {
        Ok(Pooling(match &self.kernels {
            Kernels::Portable => Box::new(portable::Builtin(reduction)),
            Kernels::Cpu(workers) => Box::new(cpu::BySpan { reduction, workers: workers.clone() }),
            Kernels::Cuda(_) => Box::new(cuda::BySpan::new(self, reduction)?),
        }))
    }

    /// Starts to copy `[rows, width]` to the host, and does not wait.
    pub fn download_rows(&self, rows: &Array) -> Result<PendingRows> {
        let words = rows.as_dtype(Dtype::Float32)?.view_dtype(Dtype::Uint32)?;
        Ok(PendingRows { words: self.download(&words)?, width: rows.dim(1) as usize })
    }
}

impl Pooling {
    /// Maps `[tokens, width]` to `[spans, width]`. Sums are taken in f32.
    pub fn apply(&self, x: &Array, spans: &[Range<usize>]) -> Result<Array> {
        let tokens = x.dim(0) as usize;
        let are_inside = spans.iter().all(|span| !span.is_empty() && span.end <= tokens);
        ensure!(are_inside && !spans.is_empty(), "the spans do not fit {tokens} tokens");
        self.0.apply(x, spans)
    }
}

impl PendingRows {
    pub fn read(self) -> Result<Vec<Vec<f32>>> {
        let words = self.words.wait()?;
        Ok(bytemuck::cast_slice(&words).chunks(self.width).map(<[f32]>::to_vec).collect())
    }
}
