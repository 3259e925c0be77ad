//! MLX's product is near the card's limit for several tokens. This adds a faster one for one token.

use anyhow::Result;
use mlx_rs::Array;

use super::Matrix;
use super::portable::Dense;
use crate::Backend;
use crate::cuda::{Kernel, Source};

const OUTPUTS_A_BLOCK: i32 = 4;

pub struct Streamed {
    dense: Dense,
    kernel: Kernel<2, 1>,
}

/// Leaves `dense` as it is if the kernel cannot take it.
pub fn speed_up(backend: &Backend, dense: Dense) -> Result<Box<dyn Matrix>> {
    let row_bytes = dense.weight.dim(1) as usize * dense.weight.item_size();
    if dense.bias.is_some()
        || dense.weight.dim(0) % OUTPUTS_A_BLOCK != 0
        || !row_bytes.is_multiple_of(16)
    {
        return Ok(Box::new(dense));
    }
    let kernel = Kernel::new(Source {
        name: "matvec",
        code: include_str!("cuda.cu"),
        float: backend.float(),
        threads: 128,
        constants: &[format!("OUTPUTS = {OUTPUTS_A_BLOCK}")],
        takes_width: true,
        resident_blocks: 8,
        ..Source::default()
    })?;
    Ok(Box::new(Streamed { dense, kernel }))
}

impl Matrix for Streamed {
    fn apply(&self, x: &Array) -> Result<Array> {
        let weight = &self.dense.weight;
        if x.shape() != [1, weight.dim(1)] {
            return self.dense.apply(x);
        }
        let blocks = (weight.dim(0) / OUTPUTS_A_BLOCK) as usize;
        self.kernel
            .launch([blocks, 1], [weight, x], [(&[1, weight.dim(0)], x.dtype())])
            .map(|[y]| y)
    }

    fn rows(&self, ids: &Array) -> Result<Array> {
        self.dense.rows(ids)
    }
}
