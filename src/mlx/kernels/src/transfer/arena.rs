//! One large allocation, lent out in parts. Pinning memory, or allocating it on a card, is too slow
//! to do for each transfer.

use std::ops::{Deref, DerefMut, Range};
use std::slice;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use memmap2::{MmapMut, MmapRaw};
use range_alloc::RangeAllocator;

use crate::cuda::Pinned;
use crate::cuda::copies::DeviceBytes;

const ALIGNMENT: usize = 256;

pub struct Arena {
    start: usize,
    free: Mutex<RangeAllocator<usize>>,
    _memory: Box<dyn Send + Sync>,
}

/// A part of an arena, which nobody else has until it is dropped.
pub struct Lease {
    arena: Arc<Arena>,
    range: Range<usize>,
    bytes: usize,
}

/// A lease of host memory.
pub struct HostLease(pub(super) Lease);

struct SharedPinned(Pinned);

// SAFETY: pinned memory may be used and freed on any thread.
unsafe impl Send for SharedPinned {}
// SAFETY: it is reached only through leases, which do not overlap.
unsafe impl Sync for SharedPinned {}

impl Arena {
    /// Its pages take no memory until they are used.
    pub fn pageable(bytes: usize) -> Result<Arc<Self>> {
        let mapping = MmapRaw::from(MmapMut::map_anon(bytes)?);
        Ok(Self::of(mapping.as_mut_ptr() as usize, bytes, mapping))
    }

    pub fn pinned(bytes: usize) -> Result<Arc<Self>> {
        let pinned = SharedPinned(Pinned::new(bytes.div_ceil(size_of::<u32>()))?);
        Ok(Self::of(pinned.0.start as usize, bytes, pinned))
    }

    pub fn on_card(bytes: usize) -> Result<Arc<Self>> {
        let memory = DeviceBytes::new(bytes)?;
        Ok(Self::of(memory.address(), bytes, memory))
    }

    fn of(start: usize, bytes: usize, memory: impl Send + Sync + 'static) -> Arc<Self> {
        let free = Mutex::new(RangeAllocator::new(0..bytes));
        Arc::new(Self { start, free, _memory: Box::new(memory) })
    }

    pub fn lease(self: &Arc<Self>, bytes: usize) -> Option<Lease> {
        let range = self.free().allocate_range(bytes.max(1).next_multiple_of(ALIGNMENT)).ok()?;
        Some(Lease { arena: self.clone(), range, bytes })
    }

    fn free(&self) -> MutexGuard<'_, RangeAllocator<usize>> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Lease {
    pub fn address(&self) -> usize {
        self.arena.start + self.range.start
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.arena.free().free_range(self.range.clone());
    }
}

impl Deref for HostLease {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes lie in the arena, which `self` keeps, and in no other lease.
        unsafe { slice::from_raw_parts(self.0.address() as *const u8, self.0.bytes) }
    }
}

impl DerefMut for HostLease {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed alone.
        unsafe { slice::from_raw_parts_mut(self.0.address() as *mut u8, self.0.bytes) }
    }
}
