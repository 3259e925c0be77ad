use anyhow::Result;
use mlx_rs::fast::ScaledDotProductAttentionMask;
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, fast, ops};

use super::{BiasTable, EncoderKernel, EncoderSpec, Prepared, Run, pieces};
use crate::Backend;
use crate::tensor::dims;

/// Bounds the scores and the bias that MLX holds for a long text.
const PIECE_QUERIES: usize = 512;

pub(super) struct Builtin {
    spec: EncoderSpec,
    /// The table, and its values on the device.
    bias: Option<(BiasTable, Array)>,
}

impl Builtin {
    pub fn new(backend: &Backend, spec: EncoderSpec, bias: Option<BiasTable>) -> Result<Self> {
        let upload = |bias: BiasTable| -> Result<_> {
            let values = backend.vector(&bias.values, backend.activations())?;
            Ok((bias, values.reshape(&[spec.heads as i32, -1])?))
        };
        Ok(Self { spec, bias: bias.map(upload).transpose()? })
    }

    /// `[heads, queries, keys]`.
    fn bias_of(&self, Run { queries, keys }: &Run) -> Result<Option<Array>> {
        let Some((BiasTable { max_distance, .. }, values)) = &self.bias else { return Ok(None) };
        let list = |range: std::ops::Range<usize>, shape: &[i32]| {
            Array::from_iter(range.start as i32..range.end as i32, shape)
        };
        let [rows, columns, last] = dims([queries.len(), keys.len(), 2 * max_distance]);
        let keys = list(keys.start + max_distance..keys.end + max_distance, &[1, columns]);
        let places = ops::clip(keys.subtract(list(queries.clone(), &[rows, 1]))?, (0, last))?;
        Ok(Some(values.take_axis(places, 1)?))
    }
}

impl EncoderKernel for Builtin {
    /// `[3, heads, tokens, head_dim]`.
    fn prepare(&self, qkv: &Array, rotations: Option<&Array>) -> Result<Array> {
        let [heads, head_dim, half] =
            dims([self.spec.heads, self.spec.head_dim, self.spec.frequencies]);
        let all = qkv.reshape(&[-1, 3, heads, head_dim])?.transpose_axes(&[1, 2, 0, 3])?;
        let Some(rotations) = rotations else { return Ok(all) };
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
        let part = |which: i32, tokens: &std::ops::Range<usize>| {
            prepared.array.try_index((which..which + 1, .., tokens.start as i32..tokens.end as i32))
        };
        let attend = |run: &Run| -> Result<Array> {
            let (queries, keys) = (part(0, &run.queries)?, part(1, &run.keys)?);
            let (values, scale, bias) =
                (part(2, &run.keys)?, self.spec.scale(), self.bias_of(run)?);
            let mask = bias.as_ref().map(ScaledDotProductAttentionMask::Array);
            Ok(fast::scaled_dot_product_attention(queries, keys, values, scale, mask, None)?)
        };
        let pieces = pieces(runs, PIECE_QUERIES, self.bias.as_ref().map(|(table, _)| table));
        let results = ops::concatenate(&pieces.iter().map(attend).collect::<Result<Vec<_>>>()?, 2)?;
        Ok(results.transpose_axes(&[0, 2, 1, 3])?.reshape(&[-1, self.spec.width() as i32])?)
    }
}
