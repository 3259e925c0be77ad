//! Copies blocks and slots between the slabs and host buffers, as raw bytes.
//!
//! A unit has a piece in the slab of each of its layers, and a buffer holds those end to end. Where
//! the host can address the slabs, it copies the pieces itself. See `cuda.rs` for the other case.

mod arena;
pub(crate) mod cuda;
mod layout;

use std::collections::BTreeMap;
use std::ptr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arena::{Arena, HostLease};
use layout::{Piece, pieces};
use slabserve_core::{CacheUnit, HostBuffer, HostMemory, TransferId};

use crate::{Backend, Device, Slab};

/// The host copies no more than this between two steps, unless a single transfer is larger.
const HOST_BYTES_A_STEP: usize = 128 << 20;

/// The memory that all models' transfers share: the host's buffers, and a card's staging area.
#[derive(Clone)]
pub struct TransferMemory {
    host: Arc<Arena>,
    link: Option<Arc<cuda::Link>>,
}

/// One model's transfers. The methods are those of [`slabserve_core::CacheCopier`].
pub struct SlabCopier {
    backend: Backend,
    bus: Option<cuda::Bus>,
    stores: BTreeMap<TransferId, Transfer<HostBuffer>>,
    loads: BTreeMap<TransferId, Transfer<Arc<HostBuffer>>>,
    next_id: u64,
}

struct Transfer<Buffer> {
    /// This comes first, because dropping it waits until the card is done with the buffers.
    staged: Option<cuda::Staged>,
    units: Vec<(CacheUnit, Buffer)>,
    bytes: usize,
}

impl TransferMemory {
    /// A backend must have opened the device on this thread.
    pub fn new(device: Device, host_bytes: usize, staging_bytes: usize) -> Result<Self> {
        if !device.has_own_memory() {
            return Ok(Self { host: Arena::pageable(host_bytes)?, link: None });
        }
        let link = Arc::new(cuda::Link::new(staging_bytes)?);
        Ok(Self { host: Arena::pinned(host_bytes)?, link: Some(link) })
    }
}

impl HostMemory for TransferMemory {
    fn allocate(&self, bytes: usize) -> Option<HostBuffer> {
        Some(Box::new(HostLease(self.host.lease(bytes)?)))
    }
}

impl SlabCopier {
    pub fn new(backend: &Backend, memory: &TransferMemory) -> Result<Self> {
        let bus = memory.link.clone().map(|link| cuda::Bus::new(backend, link)).transpose()?;
        let (stores, loads) = Default::default();
        Ok(Self { backend: backend.clone(), bus, stores, loads, next_id: 0 })
    }

    pub fn unit_bytes(&self, slabs: &[Slab], unit: CacheUnit) -> usize {
        layout::unit_bytes(slabs, unit)
    }

    pub fn is_idle(&self) -> bool {
        self.stores.is_empty() && self.loads.is_empty()
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        if let Some(bus) = &self.bus {
            return bus.has_room(bytes);
        }
        let stores = self.stores.values().map(|store| store.bytes);
        let begun: usize = stores.chain(self.loads.values().map(|load| load.bytes)).sum();
        begun == 0 || begun + bytes <= HOST_BYTES_A_STEP
    }

    pub fn start_store(
        &mut self,
        slabs: &[Slab],
        mut units: Vec<(CacheUnit, HostBuffer)>,
    ) -> Result<TransferId> {
        let buffers = Vec::from_iter(units.iter_mut().map(|(_, it)| ptr::from_mut(&mut ***it)));
        let pieces = self.pieces(slabs, units.iter().map(|it| it.0), &buffers)?;
        // SAFETY: the pieces lie in the slabs and in the buffers, which the transfer keeps.
        let staged = unsafe {
            match &self.bus {
                Some(bus) => Some(bus.start_store(&pieces, &buffers)?),
                None => {
                    for Piece { in_slab, buffer, offset, bytes } in pieces {
                        let target = buffers[buffer].cast::<u8>().add(offset);
                        ptr::copy_nonoverlapping(in_slab as *const u8, target, bytes);
                    }
                    None
                }
            }
        };
        let (id, bytes) = (self.new_id(), buffers.iter().map(|it| it.len()).sum());
        self.stores.insert(id, Transfer { staged, units, bytes });
        Ok(id)
    }

    pub fn poll_store(&mut self, id: TransferId) -> Result<Option<Vec<HostBuffer>>> {
        let store = take_if_arrived(&mut self.stores, id)?;
        Ok(store.map(|store| store.units.into_iter().map(|(_, buffer)| buffer).collect()))
    }

    pub fn start_load(&mut self, units: Vec<(CacheUnit, Arc<HostBuffer>)>) -> Result<TransferId> {
        let buffers = addresses(&units);
        // SAFETY: the transfer keeps the buffers, and nobody writes one that is shared.
        let staged =
            self.bus.as_ref().map(|bus| unsafe { bus.start_load(&buffers) }).transpose()?;
        let (id, bytes) = (self.new_id(), buffers.iter().map(|it| it.len()).sum());
        self.loads.insert(id, Transfer { staged, units, bytes });
        Ok(id)
    }

    pub fn poll_load(
        &mut self,
        slabs: &mut [Slab],
        id: TransferId,
        is_wanted: bool,
    ) -> Result<bool> {
        let Some(load) = take_if_arrived(&mut self.loads, id)? else { return Ok(false) };
        if !is_wanted {
            return Ok(true);
        }
        let buffers = addresses(&load.units);
        let pieces = self.pieces(slabs, load.units.iter().map(|it| it.0), &buffers)?;
        // SAFETY: the pieces lie in the slabs and the buffers. No step is using the slabs now, or
        // else the copy is queued behind it.
        unsafe {
            if let Some((bus, staged)) = self.bus.as_ref().zip(load.staged.as_ref()) {
                bus.finish_load(&pieces, staged)?;
                return Ok(true);
            }
            for Piece { in_slab, buffer, offset, bytes } in pieces {
                let source = buffers[buffer].cast::<u8>().add(offset);
                ptr::copy_nonoverlapping(source, in_slab as *mut u8, bytes);
            }
        }
        Ok(true)
    }

    fn pieces(
        &self,
        slabs: &[Slab],
        units: impl Iterator<Item = CacheUnit>,
        buffers: &[*mut [u8]],
    ) -> Result<Vec<Piece>> {
        // CUDA's tuned kernels write in place, in stream order, and their slabs never move.
        if !(self.bus.is_some() && self.backend.is_tuned()) {
            mlx_rs::transforms::eval(slabs.iter().flat_map(|slab| [&slab.storage, slab.fence()]))?;
        }
        ensure!(
            self.bus.is_some() == self.backend.device().has_own_memory(),
            "the transfers' memory belongs to another device"
        );
        pieces(slabs, self.bus.is_some(), units.zip(buffers.iter().map(|it| it.len())))
    }

    fn new_id(&mut self) -> TransferId {
        self.next_id += 1;
        TransferId(self.next_id)
    }
}

fn addresses(units: &[(CacheUnit, Arc<HostBuffer>)]) -> Vec<*mut [u8]> {
    units.iter().map(|(_, buffer)| ptr::from_ref::<[u8]>(buffer).cast_mut()).collect()
}

fn take_if_arrived<Buffer>(
    transfers: &mut BTreeMap<TransferId, Transfer<Buffer>>,
    id: TransferId,
) -> Result<Option<Transfer<Buffer>>> {
    let transfer = transfers.get(&id).context("the transfer is not in flight")?;
    let has_arrived = transfer.staged.as_ref().map_or(Ok(true), cuda::Staged::has_arrived)?;
    Ok(if has_arrived { transfers.remove(&id) } else { None })
}
