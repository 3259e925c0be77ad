//! The entries of all models, in host memory and on disk. Keys alone tell the models apart.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use slabserve_core::{HostBuffer, HostMemory};
use slabserve_scheduler::TierKey;

use super::disk::Disk;
use super::folder::Folder;
use super::lru::FairLru;

/// The host memory for entries on their way to or from the disk.
const TRANSIT_BYTES: usize = 512 << 20;

#[derive(Clone, Debug)]
pub struct TierSettings {
    /// Zero turns the host tier off.
    pub host_bytes: usize,
    pub disk: Option<DiskSettings>,
}

#[derive(Clone, Debug)]
pub struct DiskSettings {
    pub dir: PathBuf,
    pub bytes: u64,
}

/// Called on the engine's thread and on the disk's, so it must not block.
pub type TierLogger = Arc<dyn Fn(TierStat) + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Host,
    Disk,
}

#[derive(Clone, Copy, Debug)]
pub enum TierStat {
    Size {
        tier: Tier,
        bytes: u64,
        limit: u64,
    },
    Stored {
        tier: Tier,
        bytes: usize,
        time: Duration,
    },
    /// One request's load, which counts for the slowest tier that it needed.
    Loaded {
        tier: Tier,
        tokens: usize,
        bytes: usize,
        time: Duration,
    },
    Fault(TierFault),
}

/// Each costs only recomputing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TierFault {
    /// A load was given up, because an entry was damaged or gone.
    LostEntry,
    /// A load was given up, because computing would be quicker.
    SlowRead,
    /// An entry was not stored, because too many were waiting.
    DroppedWrite,
    /// An entry could not be written, as on a full disk.
    FailedWrite,
}

pub struct TierStore {
    memory: Box<dyn HostMemory>,
    host: Option<Mutex<FairLru<Arc<HostBuffer>>>>,
    pub(crate) disk: Option<Arc<Disk>>,
    pub(crate) log: TierLogger,
    /// The most that may wait to be written to the disk.
    pub(crate) backlog_bytes: usize,
    pub(crate) largest_transfer: usize,
    /// How often a loop that has nothing else to do looks at its transfers.
    pub(crate) poll_interval: Duration,
    /// How long a model that is being unloaded, and then the disk, may go on storing.
    pub(crate) closing_time: Duration,
}

impl TierSettings {
    /// How much [`HostMemory`] the store needs.
    pub fn memory_bytes(&self) -> usize {
        self.host_bytes.saturating_add(self.disk.as_ref().map_or(0, |_| TRANSIT_BYTES))
    }
}

impl TierStore {
    /// No transfer may be larger than `largest_transfer`.
    pub fn open(
        settings: &TierSettings,
        memory: Box<dyn HostMemory>,
        largest_transfer: usize,
        log: TierLogger,
    ) -> Result<Self> {
        let open = |DiskSettings { dir, bytes }: &DiskSettings| {
            let problem = || format!("cannot use {} as --cache-dir", dir.display());
            let folder = Folder::open(dir).with_context(problem)?;
            let disk = Arc::new(Disk::new(Box::new(folder), *bytes, log.clone()));
            disk.spawn_threads().map(|()| disk)
        };
        let disk = settings.disk.as_ref().map(open).transpose()?;
        Ok(Self { largest_transfer, ..Self::new(settings.host_bytes, disk, memory, log) })
    }

    pub(crate) fn new(
        host_bytes: usize,
        disk: Option<Arc<Disk>>,
        memory: Box<dyn HostMemory>,
        log: TierLogger,
    ) -> Self {
        let store = Self {
            memory,
            host: (host_bytes > 0).then(|| FairLru::new(host_bytes as u64).into()),
            disk,
            log,
            backlog_bytes: (host_bytes + TRANSIT_BYTES) / 2,
            largest_transfer: usize::MAX,
            poll_interval: Duration::from_micros(500),
            closing_time: Duration::from_secs(3),
        };
        store.change_host(|_| ());
        store
    }

    /// See [`slabserve_scheduler::TierConfig::store_ahead`]. The disk must not wait for eviction,
    /// but a host tier alone spends at most half of itself on what the pools still have.
    pub(super) fn store_ahead(&self, pool_bytes: usize) -> f64 {
        let host = self.host().filter(|_| self.disk.is_none());
        host.map_or(1.0, |host| (host.limit as f64 / 2.0 / pool_bytes as f64).min(1.0))
    }

    pub(super) fn set_weight(&self, tenant: u64, weight: f64) {
        self.change_host(|host| host.set_weight(tenant, weight));
        self.disk.iter().for_each(|disk| disk.set_weight(tenant, weight));
    }

    pub(super) fn has_host(&self) -> bool {
        self.host.is_some()
    }

    pub(super) fn is_in_host(&self, key: &TierKey) -> bool {
        self.host().is_some_and(|host| host.contains(key))
    }

    pub(super) fn has_any(&self, keys: RangeInclusive<TierKey>) -> bool {
        self.host().is_some_and(|host| host.keys(keys.clone()).next().is_some())
            || self.disk.as_ref().is_some_and(|disk| disk.has_any(keys))
    }

    /// Notes a use of the entry, and returns it if it is in memory.
    pub(super) fn get(&self, key: &TierKey) -> Option<Arc<HostBuffer>> {
        let unwritten = self.disk.as_ref().and_then(|disk| disk.touch(key));
        self.host().and_then(|mut host| host.touch(key).cloned()).or(unwritten)
    }

    /// Notes a use of the entry, and returns whether it has to be fetched from the device.
    pub(super) fn wants(&self, key: &TierKey) -> bool {
        match self.get(key) {
            Some(buffer) => {
                self.insert(*key, buffer);
                false
            }
            None => self.has_host() || self.disk.as_ref().is_some_and(|disk| disk.wants(key)),
        }
    }

    /// A slow disk holds stores up only if there is no host tier, which it must not starve.
    pub(super) fn takes_more(&self, bytes_in_flight: usize) -> bool {
        let backlog = self.disk.as_ref().filter(|_| !self.has_host()).map(|disk| disk.backlog());
        backlog.is_none_or(|backlog| backlog + bytes_in_flight < self.backlog_bytes)
    }

    /// Evicts from the host tier as much as that takes. Entries that it has already evicted go
    /// first, or else those that wait for a slow disk would crowd it out.
    pub(super) fn allocate(&self, bytes: usize) -> Option<HostBuffer> {
        if self.disk.is_none() && self.host()?.limit < bytes as u64 {
            return None;
        }
        let disk = self.disk.as_ref().filter(|_| self.has_host());
        loop {
            if let Some(buffer) = self.memory.allocate(bytes) {
                return Some(buffer);
            }
            if !disk.is_some_and(|disk| disk.drop_unshared_write()) {
                self.change_host(FairLru::evict)??;
            }
        }
    }

    /// Gives the entry to each tier that lacks it.
    pub(super) fn insert(&self, key: TierKey, buffer: Arc<HostBuffer>) {
        self.keep_in_host(key, &buffer);
        let Some(disk) = self.disk.as_ref().filter(|disk| disk.wants(&key)) else { return };
        if self.has_host() && disk.backlog() >= self.backlog_bytes {
            return (self.log)(TierStat::Fault(TierFault::DroppedWrite));
        }
        disk.write(key, buffer);
    }

    pub(super) fn keep_in_host(&self, key: TierKey, buffer: &Arc<HostBuffer>) {
        if !self.is_in_host(&key) {
            self.change_host(|host| host.insert(key, buffer.len() as u64, buffer.clone()));
        }
    }

    pub(super) fn forget(&self, keys: RangeInclusive<TierKey>) {
        self.change_host(|host| host.remove_range(keys.clone()));
        self.disk.iter().for_each(|disk| disk.forget(keys.clone()));
    }

    /// Gives the disk a short while to catch up, before the process ends.
    pub(crate) fn flush(&self) {
        let (began, is_behind) = (Instant::now(), |disk: &Arc<Disk>| !disk.is_flushed());
        while self.disk.as_ref().is_some_and(is_behind) && began.elapsed() < self.closing_time {
            std::thread::sleep(self.poll_interval);
        }
    }

    fn change_host<T>(&self, change: impl FnOnce(&mut FairLru<Arc<HostBuffer>>) -> T) -> Option<T> {
        let mut host = self.host()?;
        let result = change(&mut host);
        (self.log)(TierStat::Size { tier: Tier::Host, bytes: host.bytes, limit: host.limit });
        Some(result)
    }

    fn host(&self) -> Option<MutexGuard<'_, FairLru<Arc<HostBuffer>>>> {
        self.host.as_ref().map(|host| host.lock().expect("nothing panics under this lock"))
    }
}
