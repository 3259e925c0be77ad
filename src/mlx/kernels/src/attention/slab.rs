//! One layer's keys and values for every sequence, allocated once.

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype};

use crate::Batch;

/// A ticket holds nothing. It is too large for MLX's pool of scalars, which the host writes to.
pub(super) const TICKET: (&[i32], Dtype) = (&[4], Dtype::Uint32);

/// Its layout belongs to the [`super::Attention`] that made it.
pub struct Slab {
    pub(super) storage: Array,
    /// MLX orders work by data and knows nothing of writes in place. So a kernel that makes them
    /// takes this array and returns the next. The portable version replaces `storage` instead.
    pub(super) ticket: Option<Array>,
    pub(super) blocks: usize,
}

impl Slab {
    pub(super) fn new(storage: Array, blocks: usize) -> Result<Self> {
        storage.eval()?;
        Ok(Self { storage, ticket: None, blocks })
    }

    /// Evaluating this completes everything done to the slab so far. Every step must evaluate it.
    pub fn ticket(&self) -> &Array {
        self.ticket.as_ref().unwrap_or(&self.storage)
    }

    pub(super) fn ensure_holds(&self, batch: &Batch) -> Result<()> {
        let (needed, blocks) = (batch.blocks_needed(), self.blocks);
        ensure!(needed <= blocks, "the batch needs {needed} blocks, and the slab has {blocks}");
        Ok(())
    }
}
