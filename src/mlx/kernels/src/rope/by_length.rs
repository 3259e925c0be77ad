use anyhow::Result;
use mlx_rs::{Array, ops};
use slabserve_core::MropePosition;

use super::Rope;
use crate::Batch;

/// One set of frequencies for sequences within the model's short context, and one for longer ones.
pub struct ByLength {
    pub short: Box<dyn Rope>,
    pub long: Box<dyn Rope>,
}

impl Rope for ByLength {
    fn rotations_at(&self, rope_positions: &[MropePosition]) -> Result<Array> {
        self.short.rotations_at(rope_positions)
    }

    fn rotations(&self, batch: &Batch) -> Result<Array> {
        let (mut rope_positions, mut runs) = (batch.rope_positions(), Vec::new());
        for run in batch.variants().chunk_by(|a, b| a.is_long == b.is_long) {
            let rope = if run[0].is_long { &self.long } else { &self.short };
            runs.push(rope.rotations_at(&rope_positions[..run.len()])?);
            rope_positions = &rope_positions[run.len()..];
        }
        Ok(ops::concatenate(&runs, 0)?)
    }
}
