//! Copies of blocks and slots between the pools and host memory, for the tiers of the prefix cache.

use std::ops::DerefMut;
use std::sync::Arc;

use anyhow::Result;

use crate::{BlockId, SlotId};

/// One block of a KV pool or one state slot, with all the layers that it spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CacheUnit {
    Block { pool: usize, block: BlockId },
    Slot(SlotId),
}

/// One unit's bytes. Dropping it gives them back to its [`HostMemory`].
pub type HostBuffer = Box<dyn DerefMut<Target = [u8]> + Send + Sync>;

/// A fixed amount of memory that the device can copy to and from by itself.
pub trait HostMemory: Send + Sync {
    /// Returns a buffer with arbitrary contents, if there is room for it.
    fn allocate(&self, bytes: usize) -> Option<HostBuffer>;
}

/// Names a transfer from its start until a poll has reported its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TransferId(pub u64);

/// Moves units while steps run. No call waits for the bus.
///
/// A unit is read or written at one instant, between the steps that were queued before a call and
/// those queued after it. So a transfer holds no block, and any later step may reuse its units.
pub trait CacheCopier {
    fn unit_bytes(&self, unit: CacheUnit) -> usize;

    /// Whether a transfer of this size can start now.
    fn has_room(&self, bytes: usize) -> bool;

    /// Reads the units now, and starts to move them to their buffers.
    fn start_store(&mut self, units: Vec<(CacheUnit, HostBuffer)>) -> Result<TransferId>;

    /// Returns the buffers once they are filled.
    fn poll_store(&mut self, id: TransferId) -> Result<Option<Vec<HostBuffer>>>;

    /// Starts to move the buffers to the device, but writes no unit yet.
    fn start_load(&mut self, units: Vec<(CacheUnit, Arc<HostBuffer>)>) -> Result<TransferId>;

    /// Returns whether the bytes have arrived. If so, and if `is_wanted`, writes the units now.
    fn poll_load(&mut self, id: TransferId, is_wanted: bool) -> Result<bool>;
}
