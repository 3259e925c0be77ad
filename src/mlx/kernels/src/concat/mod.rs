//! Puts matrices side by side.

use anyhow::{Context, Result, ensure};
use mlx_rs::{Array, ops};

use crate::Backend;
use crate::cuda::{Kernel, Source};
use crate::tensor::dims;

const THREADS: usize = 256;
const PACK: usize = 8;

/// On CUDA, MLX's own takes a kernel for each part, and they overlap none of their neighbours.
pub struct Concat(Option<Kernel<2, 1>>);

impl Backend {
    pub fn concat(&self) -> Result<Concat> {
        let source = Source {
            name: "concat",
            code: include_str!("cuda.cu"),
            float: self.float(),
            threads: THREADS,
            constants: &[format!("PACK = {PACK}")],
            ..Source::default()
        };
        self.kernel_if_cuda(source).map(Concat)
    }
}

impl Concat {
    /// The parts have the same rows and type.
    pub fn columns(&self, parts: &[Array]) -> Result<Array> {
        let Some(kernel) = &self.0 else { return Ok(ops::concatenate(parts, 1)?) };
        let (first, rest) = parts.split_first().context("there is nothing to concatenate")?;
        rest.iter().try_fold(first.clone(), |left, right| {
            ensure!(left.dim(0) == right.dim(0), "cannot concatenate matrices of other heights");
            let (rows, widths) =
                (left.dim(0) as usize, [&left, right].map(|it| it.dim(1) as usize));
            let width: usize = widths.iter().sum();
            let blocks = [rows, width.div_ceil(THREADS * PACK)];
            let output = (&dims([rows, width])[..], left.dtype());
            kernel.launch_with(blocks, [&left, right], [output], &widths).map(|[both]| both)
        })
    }
}
