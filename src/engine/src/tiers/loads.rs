//! Brings entries from the tiers to the sequences that wait for them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use slabserve_core::{CacheCopier, CacheUnit, HostBuffer, TransferId};
use slabserve_scheduler::{Load, LoadId, Scheduler, TierKey};

use super::disk::ReadEntry;
use super::index::ModelIndex;
use super::{BATCH_BYTES, BATCH_UNITS, Tier, TierFault, TierStat};

/// How far one load reads ahead of its copies to the device.
const READ_AHEAD_BYTES: usize = 128 << 20;
/// A load is judged by its pace only after this long.
const GRACE: Duration = Duration::from_secs(2);
/// A disk that has given a load nothing for this long is taken to be stuck.
const STALL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Loads {
    /// They take turns at starting a transfer, so that a short one does not wait for a long one.
    active: VecDeque<ActiveLoad>,
    /// A transfer outlasts its load if that is given up.
    transfers: Vec<(TransferId, LoadId)>,
}

/// Each unit goes from `unread` through `reading` to `ready`, or starts there.
struct ActiveLoad {
    id: LoadId,
    tokens: usize,
    bytes: usize,
    began: Instant,
    /// When the disk last gave it an entry, or it last had no need of one.
    progressed: Instant,
    unread: VecDeque<(TierKey, CacheUnit)>,
    reading: BTreeMap<TierKey, CacheUnit>,
    ready: VecDeque<(CacheUnit, Arc<HostBuffer>)>,
    entries_read: usize,
    reads: (Arc<mpsc::Sender<ReadEntry>>, mpsc::Receiver<ReadEntry>),
}

impl Loads {
    pub fn advance(
        &mut self,
        now: Instant,
        index: &ModelIndex,
        scheduler: &mut Scheduler,
        copier: &mut dyn CacheCopier,
    ) -> Result<()> {
        for (transfer, load) in std::mem::take(&mut self.transfers) {
            if !copier.poll_load(transfer, scheduler.is_loading(load))? {
                self.transfers.push((transfer, load));
            }
        }
        let new = scheduler.take_loads().into_iter().map(|load| ActiveLoad::new(load, now, index));
        self.active.extend(new);
        self.active.retain_mut(|load| {
            let is_copying = self.transfers.iter().any(|&(_, id)| id == load.id);
            scheduler.is_loading(load.id) && load.goes_on(now, is_copying, index, scheduler)
        });
        while self.start_transfer(copier)? {}
        Ok(())
    }

    pub fn is_idle(&self) -> bool {
        self.active.is_empty() && self.transfers.is_empty()
    }

    fn start_transfer(&mut self, copier: &mut dyn CacheCopier) -> Result<bool> {
        let Some(at) = self.active.iter().position(|load| !load.ready.is_empty()) else {
            return Ok(false);
        };
        let (load, mut count, mut bytes) = (&mut self.active[at], 0, 0);
        while count < load.ready.len().min(BATCH_UNITS) && bytes < BATCH_BYTES {
            (count, bytes) = (count + 1, bytes + load.ready[count].1.len());
        }
        if !copier.has_room(bytes) {
            return Ok(false);
        }
        self.transfers.push((copier.start_load(load.ready.drain(..count).collect())?, load.id));
        self.active.rotate_left(at + 1);
        Ok(true)
    }
}

impl ActiveLoad {
    fn new(Load { id, tokens, units }: Load, now: Instant, index: &ModelIndex) -> Self {
        let (mut unread, mut ready, mut bytes) = (VecDeque::new(), VecDeque::new(), 0);
        // The first blocks are used last, so that they are evicted last.
        for (key, unit) in units.into_iter().rev() {
            bytes += index.bytes_of(&key);
            match index.store.get(&key) {
                Some(buffer) => ready.push_front((unit, buffer)),
                None => unread.push_front((key, unit)),
            }
        }
        let (sender, receiver) = mpsc::channel();
        let (began, progressed, reading, reads) =
            (now, now, BTreeMap::new(), (sender.into(), receiver));
        Self {
            id,
            tokens,
            bytes,
            began,
            progressed,
            unread,
            reading,
            ready,
            entries_read: 0,
            reads,
        }
    }

    /// Ends the load if it is complete or has failed, and otherwise returns true.
    fn goes_on(
        &mut self,
        now: Instant,
        is_copying: bool,
        index: &ModelIndex,
        scheduler: &mut Scheduler,
    ) -> bool {
        if let Err(fault) = self.read(now, index) {
            (index.store.log)(TierStat::Fault(fault));
            scheduler.finish_load(self.id, false);
            return false;
        }
        if is_copying || self.entries_to_read() + self.ready.len() > 0 {
            return true;
        }
        if scheduler.finish_load(self.id, true) {
            let is_from_host = self.entries_read == 0 && index.store.has_host();
            let tier = if is_from_host { Tier::Host } else { Tier::Disk };
            let (tokens, bytes, time) = (self.tokens, self.bytes, now - self.began);
            (index.store.log)(TierStat::Loaded { tier, tokens, bytes, time });
        }
        false
    }

    fn read(&mut self, now: Instant, index: &ModelIndex) -> Result<(), TierFault> {
        while let Ok(ReadEntry { key, buffer, time }) = self.reads.1.try_recv() {
            let Some(buffer) = buffer.map(Arc::new) else { return Err(self.discard_rest(index)) };
            index.speeds.borrow_mut().note_read(now, buffer.len(), time);
            index.store.keep_in_host(key, &buffer);
            self.ready.push_back((self.reading.remove(&key).expect("it was asked for"), buffer));
            self.entries_read += 1;
        }
        let was_reading = !self.reading.is_empty();
        self.ask_for_more(index)?;
        // The disk is not to blame for a long step in which nothing was asked of it.
        let has_just_asked = !was_reading && !self.reading.is_empty();
        if has_just_asked || !self.ready.is_empty() || self.entries_to_read() == 0 {
            self.progressed = now;
        }
        if self.is_too_slow(now, index) { Err(TierFault::SlowRead) } else { Ok(()) }
    }

    fn ask_for_more(&mut self, index: &ModelIndex) -> Result<(), TierFault> {
        if self.unread.is_empty() {
            return Ok(());
        }
        let disk = index.store.disk.as_ref().ok_or(TierFault::LostEntry)?;
        let reading = self.reading.keys().map(|key| index.bytes_of(key));
        let mut ahead: usize = reading.chain(self.ready.iter().map(|it| it.1.len())).sum();
        let mut batch = VecDeque::new();
        while ahead < READ_AHEAD_BYTES
            && let Some(&(key, unit)) = self.unread.front()
            && let Some(buffer) = index.store.allocate(index.bytes_of(&key))
        {
            ahead += buffer.len();
            self.unread.pop_front();
            self.reading.insert(key, unit);
            batch.push_back((key, buffer));
        }
        disk.read(batch, &self.reads.0);
        Ok(())
    }

    fn is_too_slow(&self, now: Instant, index: &ModelIndex) -> bool {
        let (elapsed, left) = (now - self.began, self.entries_to_read() as f64);
        let remaining = elapsed.as_secs_f64() * left / self.entries_read.max(1) as f64;
        now - self.progressed > STALL
            || elapsed > GRACE && !index.speeds.borrow().beats_computing(remaining, self.tokens)
    }

    /// What damaged one entry may have damaged the others. All are about to be computed again, and
    /// would otherwise be replaced only one at a time.
    fn discard_rest(&self, index: &ModelIndex) -> TierFault {
        for &key in self.reading.keys().chain(self.unread.iter().map(|(key, _)| key)) {
            index.store.forget(key..=key);
        }
        TierFault::LostEntry
    }

    fn entries_to_read(&self) -> usize {
        self.unread.len() + self.reading.len()
    }
}
