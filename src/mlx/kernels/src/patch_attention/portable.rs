use anyhow::Result;
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, fast, ops};

use super::{PatchKernel, PatchSpec, Prepared, Run};
use crate::tensor::dims;

pub struct Builtin(pub PatchSpec);

impl PatchKernel for Builtin {
    /// `[3, heads, patches, head_dim]`.
    fn prepare(&self, qkv: &Array, rotations: &Array) -> Result<Array> {
        let [heads, head_dim, half] = dims([self.0.heads, self.0.head_dim, self.0.frequencies]);
        let all = qkv.reshape(&[-1, 3, heads, head_dim])?.transpose_axes(&[1, 2, 0, 3])?;
        let (cos, sin) = (rotations.try_index((.., 0))?, rotations.try_index((.., 1))?);
        let part = |columns: std::ops::Range<i32>| all.try_index((..2, .., .., columns));
        let (x, y) = (part(0..half)?, part(half..2 * half)?);
        let turned = [
            x.multiply(&cos)?.subtract(y.multiply(&sin)?)?.as_dtype(qkv.dtype())?,
            y.multiply(&cos)?.add(x.multiply(&sin)?)?.as_dtype(qkv.dtype())?,
            part(2 * half..head_dim)?,
        ];
        Ok(ops::concatenate(&[ops::concatenate(&turned, 3)?, all.try_index(2..)?], 0)?)
    }

    fn attend(&self, prepared: &Prepared, runs: &[Run]) -> Result<Array> {
        let part = |which: i32, patches: &std::ops::Range<usize>| {
            prepared.array.try_index((
                which..which + 1,
                ..,
                patches.start as i32..patches.end as i32,
            ))
        };
        let attend = |Run { queries, keys }: &Run| {
            let (queries, keys, values) = (part(0, queries)?, part(1, keys)?, part(2, keys)?);
            fast::scaled_dot_product_attention(queries, keys, values, self.0.scale(), None, None)
        };
        let results =
            ops::concatenate(&runs.iter().map(attend).collect::<Result<Vec<_>, _>>()?, 2)?;
        Ok(results.transpose_axes(&[0, 2, 1, 3])?.reshape(&[-1, self.0.width() as i32])?)
    }
}
