//! Takes what the scheduler offers from the device to the tiers.

use std::time::Instant;

use anyhow::Result;
use slabserve_core::{CacheCopier, CacheUnit, HostBuffer, TransferId};
use slabserve_scheduler::{Scheduler, TierKey};

use super::index::ModelIndex;
use super::{BATCH_BYTES, BATCH_UNITS, Tier, TierFault, TierStat};

/// This leaves half of a card's staging area to loads.
const MAX_TRANSFERS: usize = 8;
/// Bounds the time between two steps that goes to entries which the tiers have already.
const OFFERS_A_STEP: usize = 1024;
/// Beside a step in flight, a store waits for this many offers or steps. Each has a fixed cost, which
/// with the portable kernels is that step's overlap.
const WORTH_A_TRANSFER: usize = 16;

pub struct Stores {
    largest_batch: usize,
    transfers: Vec<Storing>,
    batches: u64,
    steps_waited: usize,
    /// Set while offers wait for room.
    is_held_up: bool,
}

struct Storing {
    transfer: TransferId,
    batch: u64,
    keys: Vec<TierKey>,
    bytes: usize,
    began: Instant,
}

impl Stores {
    pub fn new(largest_batch: usize) -> Self {
        Self {
            largest_batch,
            transfers: Vec::new(),
            batches: 0,
            steps_waited: 0,
            is_held_up: false,
        }
    }

    pub fn advance(
        &mut self,
        now: Instant,
        is_stepping: bool,
        index: &ModelIndex,
        scheduler: &mut Scheduler,
        copier: &mut dyn CacheCopier,
    ) -> Result<()> {
        for storing in std::mem::take(&mut self.transfers) {
            match copier.poll_store(storing.transfer)? {
                Some(buffers) => storing.finish(buffers, now, index),
                None => self.transfers.push(storing),
            }
        }
        (self.is_held_up, self.steps_waited) = (false, self.steps_waited + 1);
        if is_stepping && self.steps_waited.max(scheduler.stores_offered()) < WORTH_A_TRANSFER {
            return Ok(());
        }
        self.steps_waited = 0;
        let mut offers_left = OFFERS_A_STEP;
        while offers_left > 0 && scheduler.has_store_due() {
            let in_flight = self.transfers.iter().map(|storing| storing.bytes).sum();
            self.is_held_up = self.transfers.len() == MAX_TRANSFERS
                || !index.store.takes_more(in_flight)
                || !copier.has_room(self.largest_batch);
            if self.is_held_up {
                break;
            }
            self.batches += 1;
            let (keys, units) = self.next_batch(index, scheduler, &mut offers_left);
            if !units.is_empty() {
                let bytes = units.iter().map(|(_, buffer)| buffer.len()).sum();
                let (transfer, batch) = (copier.start_store(units)?, self.batches);
                self.transfers.push(Storing { transfer, batch, keys, bytes, began: now });
            }
        }
        Ok(())
    }

    pub fn is_idle(&self) -> bool {
        self.transfers.is_empty() && !self.is_held_up
    }

    fn next_batch(
        &self,
        index: &ModelIndex,
        scheduler: &mut Scheduler,
        offers_left: &mut usize,
    ) -> (Vec<TierKey>, Vec<(CacheUnit, HostBuffer)>) {
        let (mut keys, mut units, mut bytes) = (Vec::new(), Vec::new(), 0);
        let mut arriving = index.arriving.borrow_mut();
        while *offers_left > 0
            && bytes < BATCH_BYTES
            && units.len() < BATCH_UNITS
            && let Some(offer) = scheduler.next_store()
        {
            *offers_left -= 1;
            for (key, unit) in offer {
                if arriving.contains_key(&key) || !index.store.wants(&key) {
                    continue;
                }
                let Some(buffer) = index.store.allocate(index.bytes_of(&key)) else {
                    (index.store.log)(TierStat::Fault(TierFault::DroppedWrite));
                    continue;
                };
                bytes += buffer.len();
                arriving.insert(key, self.batches);
                keys.push(key);
                units.push((unit, buffer));
            }
        }
        (keys, units)
    }
}

impl Storing {
    fn finish(self, buffers: Vec<HostBuffer>, now: Instant, index: &ModelIndex) {
        let (mut arriving, store) = (index.arriving.borrow_mut(), &index.store);
        for (key, buffer) in self.keys.into_iter().zip(buffers) {
            // It may have been forgotten meanwhile, and even been computed again.
            if arriving.get(&key) == Some(&self.batch) {
                arriving.remove(&key);
                store.insert(key, buffer.into());
            }
        }
        if store.has_host() {
            let (bytes, time) = (self.bytes, now - self.began);
            (store.log)(TierStat::Stored { tier: Tier::Host, bytes, time });
        }
    }
}
