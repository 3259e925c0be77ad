//! Picks rows of an array.

use anyhow::Result;
use mlx_rs::{Array, Dtype};

use crate::Backend;
use crate::cuda::{Kernel, Source};

/// A row gather. MLX's own is exact and quick, but on CUDA takes seconds to compile for each type.
pub struct Gather(Option<Kernel<2, 1>>);

impl Backend {
    pub fn gather(&self) -> Result<Gather> {
        let source = Source {
            name: "gather",
            code: include_str!("cuda.cu"),
            takes_width: true,
            ..Source::default()
        };
        self.kernel_if_cuda(source).map(Gather)
    }
}

impl Gather {
    /// Takes `[rows, width]` and `[count]` u32 ids below `rows`, and returns `[count, width]`.
    pub fn rows(&self, table: &Array, ids: &Array) -> Result<Array> {
        let Some(kernel) = &self.0 else { return Ok(table.take_axis(ids, 0)?) };
        let bytes = table.view_dtype(Dtype::Uint8)?;
        let [rows] = kernel.launch(
            [ids.size(), 1],
            [&bytes, ids],
            [(&[ids.dim(0), bytes.dim(1)], Dtype::Uint8)],
        )?;
        Ok(rows.view_dtype(table.dtype())?)
    }
}
