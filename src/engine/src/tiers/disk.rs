//! The disk tier: an index in memory, and threads that do all the I/O with no lock held.
//!
//! One thread carries out the index's changes in their order, so the files never exceed the limit.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::Result;
use slabserve_core::HostBuffer;
use slabserve_scheduler::TierKey;

use super::folder::bytes_on_disk;
use super::lru::FairLru;
use super::{Tier, TierFault, TierLogger, TierStat};

pub const READERS: usize = 4;
/// Uses are not recorded in the files while this many changes wait.
const MAX_QUEUED_TOUCHES: usize = 1 << 14;
/// How soon writing is tried again, if another process has the folder or a write has failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Where entries are kept. The simulation has its own.
pub trait Files: Send + Sync {
    /// Tries to become the one process that changes the files.
    fn try_lock(&self) -> bool;

    /// Each entry with its size on disk, least recently used first.
    fn list(&self) -> Vec<(TierKey, u64)>;

    /// Fails unless the entry is intact and fills `buffer` exactly.
    fn read(&self, key: &TierKey, buffer: &mut [u8]) -> io::Result<()>;

    /// Leaves either the whole entry or nothing.
    fn write(&self, key: &TierKey, bytes: &[u8]) -> io::Result<()>;

    fn touch(&self, key: &TierKey);

    fn remove(&self, key: &TierKey);
}

pub struct Disk {
    pub files: Box<dyn Files>,
    state: Mutex<State>,
    has_changes: Condvar,
    has_reads: Condvar,
    log: TierLogger,
}

struct State {
    /// An entry can be had from memory until it is written.
    index: FairLru<Weak<HostBuffer>>,
    changes: VecDeque<Change>,
    /// The size of the writes that are queued or under way.
    backlog: usize,
    is_changing: bool,
    /// The readers take an entry from each batch in turn, so that no load waits for another's.
    reads: VecDeque<ReadBatch>,
    has_lock: bool,
    is_failing: bool,
    has_warned: bool,
}

enum Change {
    Write(TierKey, Arc<HostBuffer>),
    Touch(TierKey),
    Remove(TierKey),
}

struct ReadBatch {
    entries: VecDeque<(TierKey, HostBuffer)>,
    results: Weak<mpsc::Sender<ReadEntry>>,
}

pub struct ReadEntry {
    pub key: TierKey,
    /// `None` if the entry is damaged or gone.
    pub buffer: Option<HostBuffer>,
    pub time: Duration,
}

impl Disk {
    pub fn new(files: Box<dyn Files>, limit: u64, log: TierLogger) -> Self {
        let (changes, reads, backlog, is_changing, has_lock, is_failing, has_warned) =
            Default::default();
        let index = FairLru::new(limit);
        let state =
            State { index, changes, backlog, is_changing, reads, has_lock, is_failing, has_warned };
        let (has_changes, has_reads) = Default::default();
        let disk = Self { files, state: state.into(), has_changes, has_reads, log };
        let has_lock = disk.files.try_lock();
        if !has_lock {
            tracing::warn!("another process has --cache-dir, so this one only reads it meanwhile");
        }
        disk.scan(has_lock);
        disk
    }

    /// They last as long as the process, because a stuck disk would never let them be joined.
    pub fn spawn_threads(self: &Arc<Self>) -> Result<()> {
        let spawn = |name: &str, work: fn(&Self)| {
            let disk = self.clone();
            thread::Builder::new().name(name.into()).spawn(move || {
                loop {
                    work(&disk);
                }
            })
        };
        spawn("cache-writer", Self::work_as_writer)?;
        (0..READERS).try_for_each(|_| Ok(spawn("cache-reader", Self::work_as_reader).map(drop)?))
    }

    pub fn set_weight(&self, tenant: u64, weight: f64) {
        self.state().index.set_weight(tenant, weight);
    }

    pub fn has_any(&self, keys: RangeInclusive<TierKey>) -> bool {
        self.state().index.keys(keys).next().is_some()
    }

    pub fn wants(&self, key: &TierKey) -> bool {
        let state = self.state();
        state.has_lock && !state.is_failing && !state.index.contains(key)
    }

    pub fn backlog(&self) -> usize {
        self.state().backlog
    }

    pub fn is_flushed(&self) -> bool {
        let state = self.state();
        state.changes.is_empty() && !state.is_changing
    }

    /// Notes a use of the entry, and returns it if it is still in memory.
    pub fn touch(&self, key: &TierKey) -> Option<Arc<HostBuffer>> {
        let mut state = self.state();
        let buffer = state.index.touch(key)?.upgrade();
        if state.changes.len() < MAX_QUEUED_TOUCHES {
            self.queue(&mut state, [Change::Touch(*key)]);
        }
        buffer
    }

    pub fn write(&self, key: TierKey, buffer: Arc<HostBuffer>) {
        let (mut state, bytes) = (self.state(), bytes_on_disk(buffer.len()));
        let evicted = state.index.insert(key, bytes, Arc::downgrade(&buffer));
        let write = state.index.contains(&key).then_some(Change::Write(key, buffer));
        self.queue(&mut state, evicted.into_iter().map(Change::Remove).chain(write));
    }

    /// Drops the oldest write that alone keeps its entry in memory, if there is one.
    pub fn drop_unshared_write(&self) -> bool {
        let mut state = self.state();
        let is_unshared =
            |it: &Change| matches!(it, Change::Write(_, buffer) if Arc::strong_count(buffer) == 1);
        let oldest = state.changes.iter().position(is_unshared);
        let Some(Change::Write(key, buffer)) = oldest.and_then(|at| state.changes.remove(at))
        else {
            return false;
        };
        state.backlog -= bytes_on_disk(buffer.len()) as usize;
        let removed = state.index.remove_range(key..=key);
        self.queue(&mut state, removed.into_iter().map(Change::Remove));
        (self.log)(TierStat::Fault(TierFault::DroppedWrite));
        true
    }

    pub fn forget(&self, keys: RangeInclusive<TierKey>) {
        let mut state = self.state();
        let removed = state.index.remove_range(keys);
        self.queue(&mut state, removed.into_iter().map(Change::Remove));
    }

    /// Fills each buffer from its entry. Dropping `results` cancels the rest.
    pub fn read(
        &self,
        entries: VecDeque<(TierKey, HostBuffer)>,
        results: &Arc<mpsc::Sender<ReadEntry>>,
    ) {
        if !entries.is_empty() {
            let mut state = self.state();
            // Readers that are stuck would never free the buffers of loads that have given up.
            state.reads.retain(|batch| batch.results.strong_count() > 0);
            state.reads.push_back(ReadBatch { entries, results: Arc::downgrade(results) });
            self.has_reads.notify_all();
        }
    }

    /// Reads the next entry that was asked for, if there is one.
    pub fn read_one(&self) -> bool {
        let mut state = self.state();
        let Some(mut batch) = state.reads.pop_front() else { return false };
        if batch.results.strong_count() == 0 {
            return true;
        }
        let (key, mut buffer) = batch.entries.pop_front().expect("no batch is empty");
        let results = batch.results.clone();
        state.reads.extend((!batch.entries.is_empty()).then_some(batch));
        drop(state);

        let began = Instant::now();
        let buffer = self.files.read(&key, &mut buffer).ok().map(|()| buffer);
        if let Some(results) = results.upgrade() {
            _ = results.send(ReadEntry { key, buffer, time: began.elapsed() });
        }
        true
    }

    /// Carries out the oldest change, if there is one.
    pub fn change_one(&self) -> bool {
        let mut state = self.state();
        let Some(change) = state.changes.pop_front() else { return false };
        state.is_changing = true;
        drop(state);
        match change {
            Change::Write(key, buffer) => self.write_file(key, &buffer),
            Change::Touch(key) => self.files.touch(&key),
            Change::Remove(key) => self.files.remove(&key),
        }
        self.state().is_changing = false;
        true
    }

    /// Lets writing begin again, if it can.
    pub fn retry(&self) {
        let has_lock = self.state().has_lock;
        if !has_lock && self.files.try_lock() {
            tracing::info!("--cache-dir has come free, so this process now writes to it");
            self.scan(true);
        }
        self.state().is_failing = false;
    }

    fn write_file(&self, key: TierKey, bytes: &[u8]) {
        let began = Instant::now();
        let written = self.files.write(&key, bytes);
        self.state().backlog -= bytes_on_disk(bytes.len()) as usize;
        let Err(error) = written else {
            let (bytes, time) = (bytes.len(), began.elapsed());
            return (self.log)(TierStat::Stored { tier: Tier::Disk, bytes, time });
        };
        self.forget(key..=key);
        (self.log)(TierStat::Fault(TierFault::FailedWrite));
        let mut state = self.state();
        state.is_failing = true;
        if !std::mem::replace(&mut state.has_warned, true) {
            tracing::warn!("cannot write to --cache-dir, which costs only recomputing: {error}");
        }
    }

    /// Replaces the index with what the files have.
    fn scan(&self, has_lock: bool) {
        let entries = self.files.list();
        let mut state = self.state();
        state.has_lock = has_lock;
        state.index.clear();
        let insert = |(key, bytes)| state.index.insert(key, bytes, Weak::new());
        let evicted = Vec::from_iter(entries.into_iter().flat_map(insert));
        self.queue(&mut state, evicted.into_iter().map(Change::Remove));
    }

    fn queue(&self, state: &mut State, changes: impl IntoIterator<Item = Change>) {
        let (bytes, limit) = (state.index.bytes, state.index.limit);
        (self.log)(TierStat::Size { tier: Tier::Disk, bytes, limit });
        if !state.has_lock {
            return;
        }
        if state.changes.is_empty() {
            self.has_changes.notify_one();
        }
        for change in changes {
            if let Change::Write(_, buffer) = &change {
                state.backlog += bytes_on_disk(buffer.len()) as usize;
            }
            state.changes.push_back(change);
        }
    }

    fn work_as_writer(&self) {
        while self.change_one() {}
        let state = self.state();
        if state.has_lock && !state.is_failing {
            drop(self.has_changes.wait_while(state, |state| state.changes.is_empty()));
        } else {
            drop(state);
            thread::sleep(RETRY_INTERVAL);
            self.retry();
        }
    }

    fn work_as_reader(&self) {
        drop(self.has_reads.wait_while(self.state(), |state| state.reads.is_empty()));
        self.read_one();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }
}
