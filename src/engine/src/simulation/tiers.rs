//! The real tiers over a fake disk and a fake bus, which are slow and fail at random.

use std::collections::BTreeMap;
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use slabserve_core::{HostBuffer, HostMemory, ModelInfo};
use slabserve_scheduler::TierKey;

use super::executor::Probe;
use super::workload::{Rng, pick};
use crate::tiers::disk::{Disk, Files};
use crate::{StepLoop, Tier, TierFault, TierStat, TierStore};

pub const CASES: [&str; 9] = [
    "loaded from the host",
    "loaded from the disk",
    "a load arrived that nobody wanted",
    "a store was in flight during a step",
    "an entry was lost",
    "a read was too slow",
    "a write was dropped",
    "a write failed",
    "the disk was full to its limit",
];

/// What each of the simulation's small entries counts for.
const FILE_BYTES: u64 = 4096;

pub struct FakeTiers {
    store: Arc<TierStore>,
    rng: Rng,
    /// For how many more steps the disk does nothing.
    stuck_for: usize,
    seen: Seen,
}

type Seen = Arc<Mutex<Vec<&'static str>>>;

struct FakeFiles {
    files: Mutex<(BTreeMap<TierKey, Vec<u8>>, Rng)>,
    limit: u64,
    seen: Seen,
}

/// Counts the bytes that are free.
pub struct FakeMemory(pub Arc<AtomicUsize>);

struct FakeBuffer(Vec<u8>, Arc<AtomicUsize>);

impl FakeTiers {
    pub fn new(mut rng: Rng) -> Self {
        let seen = Seen::default();
        let noted = seen.clone();
        let log = Arc::new(move |stat| noted.lock().unwrap().extend(case_of(stat)));
        let (host_bytes, files) = pick(&mut rng, &[(0, 8), (0, 100), (600, 100), (9000, 0)]);
        let limit = files * FILE_BYTES;
        let files = Mutex::new((BTreeMap::new(), Rng::from_rng(&mut rng)));
        let files = Box::new(FakeFiles { files, limit, seen: seen.clone() });
        let disk = (limit > 0).then(|| Arc::new(Disk::new(files, limit, log.clone())));
        let memory = FakeMemory(Arc::new(pick(&mut rng, &[500, 20_000, 20_000]).into()));
        let mut store = TierStore::new(host_bytes, disk, Box::new(memory), log);
        (store.poll_interval, store.closing_time) = (Duration::ZERO, Duration::ZERO);
        store.backlog_bytes = pick(&mut rng, &[2, 100]) * FILE_BYTES as usize;
        Self { store: store.into(), rng, stuck_for: 0, seen }
    }

    /// A disk that does nothing and has room for one waiting entry, and no host tier.
    pub fn stuck(mut rng: Rng, closing_time: Duration) -> Self {
        let (seen, limit) = (Seen::default(), 100 * FILE_BYTES);
        let files = Mutex::new((BTreeMap::new(), Rng::from_rng(&mut rng)));
        let files = Box::new(FakeFiles { files, limit, seen: seen.clone() });
        let disk = Arc::new(Disk::new(files, limit, Arc::new(drop)));
        let memory = Box::new(FakeMemory(Arc::new(usize::MAX.into())));
        let mut store = TierStore::new(0, Some(disk), memory, Arc::new(drop));
        (store.backlog_bytes, store.closing_time) = (1, closing_time);
        Self { store: store.into(), rng, stuck_for: usize::MAX, seen }
    }

    /// Models with the same pools compute the same, so each finds the entries of the others.
    pub fn attach(&self, step_loop: &mut StepLoop, info: &ModelInfo) {
        let identity = blake3::hash(format!("{:?}", info.cache).as_bytes()).into();
        step_loop.use_tiers(self.store.clone(), identity, |id| id.0.to_string().into());
    }

    /// Does what the disk's threads might between two steps.
    pub fn work(&mut self, probe: &Probe) {
        self.seen.lock().unwrap().drain(..).for_each(|case| probe.note(case, true));
        let Some(disk) = &self.store.disk else { return };
        if self.rng.random_bool(0.02) {
            self.stuck_for = 8;
        }
        self.stuck_for = self.stuck_for.saturating_sub(1);
        while self.stuck_for == 0 && self.rng.random_bool(0.9) {
            disk.read_one();
            disk.change_one();
        }
        disk.retry();
    }
}

fn case_of(stat: TierStat) -> Option<&'static str> {
    Some(match stat {
        TierStat::Loaded { tier: Tier::Host, .. } => "loaded from the host",
        TierStat::Loaded { tier: Tier::Disk, .. } => "loaded from the disk",
        TierStat::Fault(TierFault::LostEntry) => "an entry was lost",
        TierStat::Fault(TierFault::SlowRead) => "a read was too slow",
        TierStat::Fault(TierFault::DroppedWrite) => "a write was dropped",
        TierStat::Fault(TierFault::FailedWrite) => "a write failed",
        TierStat::Size { bytes, limit, .. } => return (bytes > limit).then(|| panic!("{stat:?}")),
        TierStat::Stored { .. } => return None,
    })
}

impl Files for FakeFiles {
    fn try_lock(&self) -> bool {
        true
    }

    fn list(&self) -> Vec<(TierKey, u64)> {
        Vec::new()
    }

    fn read(&self, key: &TierKey, buffer: &mut [u8]) -> io::Result<()> {
        let (files, rng) = &mut *self.files.lock().unwrap();
        let intact = files.get(key).filter(|_| rng.random_bool(0.9));
        buffer.copy_from_slice(intact.ok_or(io::ErrorKind::InvalidData)?);
        Ok(())
    }

    fn write(&self, key: &TierKey, bytes: &[u8]) -> io::Result<()> {
        let (files, rng) = &mut *self.files.lock().unwrap();
        if rng.random_bool(0.02) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        files.insert(*key, bytes.into());
        let bytes = files.len() as u64 * FILE_BYTES;
        assert!(bytes <= self.limit, "the files exceed the limit");
        let case = (bytes == self.limit).then_some("the disk was full to its limit");
        self.seen.lock().unwrap().extend(case);
        Ok(())
    }

    fn touch(&self, _: &TierKey) {}

    fn remove(&self, key: &TierKey) {
        self.files.lock().unwrap().0.remove(key);
    }
}

impl HostMemory for FakeMemory {
    fn allocate(&self, bytes: usize) -> Option<HostBuffer> {
        let take = |free: usize| free.checked_sub(bytes);
        self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).ok()?;
        Some(Box::new(FakeBuffer(vec![0xaa; bytes], self.0.clone())))
    }
}

impl Deref for FakeBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for FakeBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for FakeBuffer {
    fn drop(&mut self) {
        self.1.fetch_add(self.0.len(), Ordering::Relaxed);
    }
}
