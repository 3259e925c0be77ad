//! Multiplying by a constant or by a function of the position.

use anyhow::Result;
use mlx_rs::{Array, Dtype, ops};

use crate::tensor::dims;
use crate::{Backend, Batch};

/// Multiplies by a constant. MLX's own multiplication is exact, so there is no tuned version.
#[derive(Clone)]
pub struct Scale(Option<Array>);

impl Scale {
    pub const NONE: Self = Self(None);

    pub fn apply(&self, x: Array) -> Result<Array> {
        let Some(factor) = &self.0 else { return Ok(x) };
        Ok(x.multiply(factor)?.as_dtype(x.dtype())?)
    }
}

/// Llama 4's scaling of queries: by `1 + beta * ln(1 + n)` after `n` whole periods.
#[derive(Clone, Copy, PartialEq)]
pub struct QueryScale {
    pub beta: f32,
    pub period: u32,
}

impl QueryScale {
    /// Scales the first `columns` of `qkv`. A step within the first period costs nothing.
    pub fn apply(
        self,
        backend: &Backend,
        qkv: Array,
        columns: usize,
        batch: &Batch,
    ) -> Result<Array> {
        let positions = batch.rope_positions().iter().map(|axes| axes[0]);
        let factors = batch.tables(self, || {
            if positions.clone().all(|position| position < self.period) {
                return Ok(None);
            }
            let factor = |position| 1.0 + self.beta * ((position / self.period) as f32).ln_1p();
            let words = backend.upload(&Vec::from_iter(positions.map(factor).map(f32::to_bits)))?;
            Ok(Some(words.view_dtype(Dtype::Float32)?.reshape(&[-1, 1])?))
        })?;
        let Some(factors) = &*factors else { return Ok(qkv) };
        let mut parts = qkv.split_at_indices(&dims([columns]), 1)?;
        parts[0] = parts[0].multiply(factors)?.as_dtype(qkv.dtype())?;
        Ok(ops::concatenate(&parts, 1)?)
    }
}

impl Backend {
    pub fn scale(&self, factor: f32) -> Result<Scale> {
        // The factor stays in f32, because a 16-bit one would put the same error on every layer.
        Ok(Scale((factor != 1.0).then(|| self.vector(&[factor], Dtype::Float32)).transpose()?))
    }

    /// Multiplies each column by a constant of its own.
    pub fn scale_columns(&self, factors: &[f32]) -> Result<Scale> {
        Ok(Scale(Some(self.vector(factors, Dtype::Float32)?)))
    }
}
