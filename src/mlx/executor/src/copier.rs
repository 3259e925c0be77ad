//! The executor's transfers, which the kernels crate carries out on its slabs.

use std::sync::Arc;

use anyhow::Result;
use slabserve_core::{CacheCopier, CacheUnit, HostBuffer, TransferId};
use slabserve_kernels::{Slab, SlabCopier};

pub struct Copier<'a> {
    pub transfers: &'a mut SlabCopier,
    pub slabs: &'a mut [Slab],
    /// Set if the device is a GPU and has no step of this model in flight.
    pub may_rest: bool,
}

impl CacheCopier for Copier<'_> {
    fn unit_bytes(&self, unit: CacheUnit) -> usize {
        self.transfers.unit_bytes(self.slabs, unit)
    }

    fn has_room(&self, bytes: usize) -> bool {
        self.transfers.has_room(bytes)
    }

    fn start_store(&mut self, units: Vec<(CacheUnit, HostBuffer)>) -> Result<TransferId> {
        self.transfers.start_store(self.slabs, units)
    }

    fn poll_store(&mut self, id: TransferId) -> Result<Option<Vec<HostBuffer>>> {
        let buffers = self.transfers.poll_store(id)?;
        rest_if(self.may_rest && self.transfers.is_idle()).map(|()| buffers)
    }

    fn start_load(&mut self, units: Vec<(CacheUnit, Arc<HostBuffer>)>) -> Result<TransferId> {
        self.transfers.start_load(units)
    }

    fn poll_load(&mut self, id: TransferId, is_wanted: bool) -> Result<bool> {
        let has_arrived = self.transfers.poll_load(self.slabs, id, is_wanted)?;
        rest_if(self.may_rest && self.transfers.is_idle()).map(|()| has_arrived)
    }
}

/// On CUDA, a thread of MLX's spins from any work until the next full wait.
pub fn rest_if(is_idle_gpu: bool) -> Result<()> {
    if is_idle_gpu { slabserve_kernels::synchronize() } else { Ok(()) }
}
