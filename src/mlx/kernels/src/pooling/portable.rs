use std::ops::Range;

use anyhow::Result;
use mlx_rs::{Array, Dtype, ops};

use super::{PoolingKernel, Reduction};
use crate::row_range;

pub struct Builtin(pub Reduction);

impl PoolingKernel for Builtin {
    fn apply(&self, x: &Array, spans: &[Range<usize>]) -> Result<Array> {
        let wide = x.as_dtype(Dtype::Float32)?;
        let reduce = |span: &Range<usize>| -> Result<Array> {
            let tokens = row_range(&wide, span.clone())?;
            Ok(match self.0 {
                Reduction::Mean => tokens.mean_axis(0, true)?,
                Reduction::Max => tokens.max_axis(0, true)?,
            })
        };
        let rows = spans.iter().map(reduce).collect::<Result<Vec<_>>>()?;
        Ok(ops::concatenate(&rows, 0)?.as_dtype(x.dtype())?)
    }
}
