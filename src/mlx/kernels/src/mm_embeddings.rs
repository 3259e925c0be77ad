//! Replaces a step's placeholder tokens with the vision encoder's embeddings.

use std::ops::Range;

use anyhow::Result;
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, ops};

/// The multimodal embeddings of a step. They come in levels: the first replaces the token
/// embeddings, and each further one is added after one more layer (DeepStack, arXiv 2406.04334).
#[derive(Default)]
pub struct MultimodalEmbeddings(Vec<(usize, Vec<Array>)>);

impl MultimodalEmbeddings {
    /// Assigns `rows` of each level to the step's tokens from `at` on. Calls must be in
    /// token order.
    pub fn push(&mut self, at: usize, levels: &[Array], rows: Range<usize>) -> Result<()> {
        let parts = levels.iter().map(|level| row_range(level, rows.clone()));
        self.0.push((at, parts.collect::<Result<_>>()?));
        Ok(())
    }

    /// Applies one level to `x`, which is `[tokens, hidden]`. Other tokens keep their bits.
    pub fn apply(&self, level: usize, x: Array) -> Result<Array> {
        let (mut pieces, mut end) = (Vec::new(), 0);
        for (at, levels) in &self.0 {
            let Some(embedding) = levels.get(level) else { continue };
            pieces.push(row_range(&x, end..*at)?);
            end = at + embedding.dim(0) as usize;
            pieces.push(if level == 0 {
                embedding.clone()
            } else {
                row_range(&x, *at..end)?.add(embedding)?
            });
        }
        if pieces.is_empty() {
            return Ok(x);
        }
        pieces.push(row_range(&x, end..x.dim(0) as usize)?);
        pieces.retain(|piece| piece.size() > 0);
        Ok(ops::concatenate(&pieces, 0)?)
    }
}

/// A view of some rows of `x`.
pub fn row_range(x: &Array, rows: Range<usize>) -> Result<Array> {
    Ok(x.try_index(rows.start as i32..rows.end as i32)?)
}
