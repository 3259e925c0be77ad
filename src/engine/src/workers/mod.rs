//! Prepares expensive sampling inputs, such as grammar masks, off the engine's thread.
//!
//! A step waits for them only for as long as each tenant's allowance lasts. A row whose input is
//! late sits out the following steps, so it slows nobody else.

mod threads;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use slabserve_core::{SeqId, TenantId};
use slabserve_scheduler::ServiceClass;
pub use threads::ThreadPool;

use crate::request::Failure;
use crate::sampling_state::SamplingState;

/// Steps wait for one tenant during at most one part in this many of the time.
const WAIT_PARTS: u32 = 4;
/// The most waiting that a tenant can save up. It covers the odd slow mask of a real schema.
const MAX_ALLOWANCE: Duration = Duration::from_millis(50);

/// A sampling state with its next input ready, and whether its reply is complete.
pub type Prepared = Result<(SamplingState, bool), Failure>;
/// A tenant's background work is counted apart, so that it never delays the tenant's other work.
pub type Owner = (TenantId, ServiceClass);
pub type Job = Box<dyn FnOnce() -> Prepared + Send>;

/// Runs jobs. The simulation has a pool of its own, with a clock of its own.
pub trait WorkerPool {
    fn spawn(&mut self, owner: Owner, seq: SeqId, job: Job);

    /// Drops the job if it has not begun.
    fn cancel(&mut self, owner: Owner, seq: SeqId);

    fn receive(&mut self, timeout: Duration) -> Option<(SeqId, Prepared)>;

    fn now(&self) -> Instant;
}

pub struct SamplingWorkers {
    pool: Box<dyn WorkerPool>,
    pending: HashMap<SeqId, Owner>,
    finished: BTreeMap<SeqId, Prepared>,
    /// How long steps may wait for each tenant, and when that was last counted.
    allowances: HashMap<Owner, (Duration, Instant)>,
}

impl SamplingWorkers {
    pub fn new(pool: Box<dyn WorkerPool>) -> Self {
        let (pending, finished, allowances) = Default::default();
        Self { pool, pending, finished, allowances }
    }

    /// A sequence has at most one job at a time.
    pub fn spawn(&mut self, owner: Owner, seq: SeqId, job: Job) {
        self.pending.insert(seq, owner);
        self.pool.spawn(owner, seq, job);
    }

    pub fn cancel(&mut self, seq: SeqId) {
        self.finished.remove(&seq);
        if let Some(owner) = self.pending.remove(&seq) {
            self.pool.cancel(owner, seq);
        }
    }

    /// Waits for these sequences' jobs, but for no tenant longer than its allowance.
    pub fn wait_for(&mut self, seqs: &HashSet<SeqId>) {
        let began = self.pool.now();
        let mut unfinished = HashMap::<Owner, usize>::new();
        for owner in seqs.iter().filter_map(|seq| self.pending.get(seq)) {
            *unfinished.entry(*owner).or_default() += 1;
        }
        for &owner in unfinished.keys() {
            let (left, counted_at) = self.allowances.entry(owner).or_insert((MAX_ALLOWANCE, began));
            *left = MAX_ALLOWANCE.min(*left + (began - *counted_at) / WAIT_PARTS);
            *counted_at = began;
        }
        loop {
            let waited = self.pool.now() - began;
            unfinished.retain(|owner, jobs| {
                let (left, _) = self.allowances.get_mut(owner).expect("it was just counted");
                let keeps_waiting = *jobs > 0 && waited < *left;
                if !keeps_waiting {
                    *left = left.saturating_sub(waited);
                }
                keeps_waiting
            });
            let left = unfinished.keys().map(|owner| self.allowances[owner].0).min();
            let Some(left) = left else { return };
            if let Some((seq, owner)) = self.receive(left - waited)
                && let Some(jobs) = unfinished.get_mut(&owner).filter(|_| seqs.contains(&seq))
            {
                *jobs -= 1;
            }
        }
    }

    /// Waits for any job, if there is one.
    pub fn wait_for_any(&mut self, timeout: Duration) {
        if self.finished.is_empty() && !self.pending.is_empty() {
            self.receive(timeout);
        }
    }

    pub fn take(&mut self, seq: SeqId) -> Option<Prepared> {
        self.finished.remove(&seq)
    }

    /// Takes all that is finished, without waiting.
    pub fn take_all(&mut self) -> BTreeMap<SeqId, Prepared> {
        while !self.pending.is_empty() && self.receive(Duration::ZERO).is_some() {}
        std::mem::take(&mut self.finished)
    }

    /// Returns `None` after a timeout, and for the job of a sequence that was cancelled.
    fn receive(&mut self, timeout: Duration) -> Option<(SeqId, Owner)> {
        let (seq, prepared) = self.pool.receive(timeout)?;
        let owner = self.pending.remove(&seq)?;
        self.finished.insert(seq, prepared);
        Some((seq, owner))
    }
}
