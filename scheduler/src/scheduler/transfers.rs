//! The calls through which the tiers are filled and read.
//!
//! The caller copies a unit only between two plans, and in the order of the device's work. That is
//! why a load or a store in flight holds no block.

use std::rc::Rc;

use super::Scheduler;
use crate::cache::{Hit, Segment};
use crate::sequence::Sequence;
use crate::{CacheUnit, Load, LoadId, TierConfig, TierIndex, TierKey};

#[derive(Debug, Default)]
pub struct Loads {
    /// Those that the caller has yet to take.
    untaken: Vec<Load>,
    begun: u64,
}

impl Scheduler {
    /// It must come before the first submission.
    pub fn set_tiers(&mut self, index: Rc<dyn TierIndex>, config: TierConfig) {
        assert!(self.submissions == 0 && config.min_load_tokens > 0);
        if self.config.prefix_cache {
            self.cache.set_tiers(index, config);
        }
    }

    /// The loads that have begun since the last call.
    pub fn take_loads(&mut self) -> Vec<Load> {
        std::mem::take(&mut self.loads.untaken)
    }

    /// False once the load's sequence has been cancelled or preempted. Its units may then belong to
    /// another, and must not be written.
    pub fn is_loading(&self, id: LoadId) -> bool {
        self.running.get(&id.arrival).is_some_and(|sequence| sequence.load == Some(id))
    }

    /// Lets the sequence go on if all of its units were written. Otherwise it goes back to the
    /// queue, and computes them. Returns whether it goes on.
    pub fn finish_load(&mut self, id: LoadId, is_complete: bool) -> bool {
        if !self.is_loading(id) {
            return false;
        }
        let sequence = self.running.get_mut(&id.arrival).expect("it is loading");
        // A row that has failed meanwhile casts doubt on what was loaded.
        if !(is_complete && sequence.is_publishing()) {
            sequence.queueing.skips_tiers = true;
            self.send_back(id.arrival);
            return false;
        }
        if !sequence.has_started() {
            sequence.queueing.prompt_charge.cached_tokens = Some(sequence.data.ahead().start);
            self.totals.cache_hit_tokens += sequence.data.ahead().start as u64;
        }
        sequence.load = None;
        sequence.publish(&mut self.cache, Some(Segment::Probationary));
        true
    }

    pub fn has_store_due(&self) -> bool {
        self.cache.has_store_due()
    }

    /// How many more times [`Self::next_store`] will give something, once all are due.
    pub fn stores_offered(&self) -> usize {
        self.cache.offered_nodes()
    }

    /// The next units that the tiers should have, which may be none. They must be read before any
    /// other call, or else passed over.
    pub fn next_store(&mut self) -> Option<Vec<(TierKey, CacheUnit)>> {
        self.cache.next_store()
    }

    pub(super) fn extend_hit(&self, sequence: &Sequence, hit: Hit) -> Hit {
        if sequence.queueing.skips_tiers {
            return hit;
        }
        self.cache.extend_from_tiers(sequence.namespace, sequence.skippable(), hit)
    }

    /// Begins the load, if the hit with which the sequence has just started needs one.
    pub(super) fn begin_load(&mut self, sequence: &mut Sequence, hit: &Hit) {
        let Some(missing) = &hit.missing else { return };
        self.loads.begun += 1;
        let id = LoadId { arrival: sequence.arrival, number: self.loads.begun };
        let units = sequence.begin_load(&mut self.cache, id, missing);
        self.loads.untaken.push(Load { id, tokens: missing.saved_tokens, units });
    }
}
