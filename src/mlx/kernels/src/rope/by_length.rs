use anyhow::Result;
use mlx_rs::{Array, ops};
use slabserve_scheduler::Place;

use super::Rope;
use crate::Batch;

/// One set of frequencies for sequences within the model's short context, and one for longer ones.
pub struct ByLength {
    pub short: Box<dyn Rope>,
    pub long: Box<dyn Rope>,
}

impl Rope for ByLength {
    fn rotations_at(&self, places: &[Place]) -> Result<Array> {
        self.short.rotations_at(places)
    }

    fn rotations(&self, batch: &Batch) -> Result<Array> {
        let (mut places, mut runs) = (batch.places(), Vec::new());
        for run in batch.variants().chunk_by(|a, b| a.is_long == b.is_long) {
            let rope = if run[0].is_long { &self.long } else { &self.short };
            runs.push(rope.rotations_at(&places[..run.len()])?);
            places = &places[run.len()..];
        }
        Ok(ops::concatenate(&runs, 0)?)
    }
}
