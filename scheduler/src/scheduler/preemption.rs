//! Preemption: which running sequences give their memory back, and for whose sake.

use std::collections::{BTreeMap, BinaryHeap};

use super::Scheduler;
use crate::cache::ReleasedBlocks;
use crate::sequence::{Arrival, Sequence};
use crate::{ServiceClass, TenantId};

/// When tenants have to take turns, a sequence samples at least this many tokens before it is
/// preempted for a new request, and one for every so many that it had when it was admitted.
const MIN_TIME_SLICE: usize = 32;
const TOKENS_PER_SLICE_TOKEN: usize = 8;
/// A reply that has already begun waits this many times as long for its next turn.
const RESUMED_SLICE_FACTOR: usize = 8;

/// The parts of `max_num_seqs` and of the KV pools that a tenant's running sequences take.
#[derive(Clone, Copy, Default)]
struct Usage {
    sequences: f64,
    memory: f64,
}

impl Usage {
    fn add(&mut self, other: Self, times: f64) {
        self.sequences += times * other.sequences;
        self.memory += times * other.memory;
    }

    /// The tenant's dominant share, as in dominant resource fairness.
    fn share(self, weight: f64) -> f64 {
        self.sequences.max(self.memory) / weight
    }
}

impl Scheduler {
    /// Gives each running sequence, oldest first, KV space for its newest token.
    pub(super) fn grow_running(&mut self) {
        let outgrown: Vec<_> = (self.running.values())
            .filter(|sequence| sequence.is_outgrown(&self.cache))
            .map(|sequence| sequence.arrival)
            .collect();
        for arrival in outgrown {
            // This sequence may itself be preempted, to make room for it or for an older one.
            while let Some(sequence) = self.running.get_mut(&arrival)
                && !sequence.try_grow(&mut self.cache)
            {
                self.preempt(self.victim_for_memory());
            }
        }
    }

    /// Background work goes first. Then comes the most-served tenant's last sequence, by priority
    /// and then by age. The oldest sequence is spared, so that it always advances.
    fn victim_for_memory(&self) -> Arrival {
        let running = || self.running.values();
        let spared = running().min_by_key(|it| (self.is_yielding(it), it.arrival));
        let others = running().filter(|it| Some(it.arrival) != spared.map(|it| it.arrival));
        let served = |it: &Sequence| self.waiting[it.class].served(it.tenant());
        let victim = others
            .max_by_key(|it| (self.is_yielding(it), served(it), it.queueing.priority, it.arrival));
        victim.expect("a sequence that runs alone fits the pools").arrival
    }

    /// Sends a running sequence or a follower back to the queue. It keeps its tokens.
    pub(super) fn preempt(&mut self, arrival: Arrival) {
        if self.following.remove(&arrival).is_some() {
            return self.requeue_follower(arrival);
        }
        self.send_back(arrival);
        self.totals.preemptions += 1;
    }

    /// Admits a waiting sequence, preempting as much background work as that takes.
    pub(super) fn admit_over_background(&mut self, arrival: Arrival) -> bool {
        while !self.try_admit(arrival, self.running.len()) {
            let Some(victim) = self.background_victim(&self.parked[&arrival]) else { return false };
            self.preempt(victim);
        }
        true
    }

    fn background_victim(&self, claimant: &Sequence) -> Option<Arrival> {
        if self.waiting[ServiceClass::Background].running() == 0 || !self.can_preempt() {
            return None;
        }
        // Only its own background work can bring a tenant under its `max_running`.
        let helps =
            |it: &Sequence| self.may_run(claimant.tenant()) || it.tenant() == claimant.tenant();
        let candidates = self.admitted().filter(|it| self.is_yielding(it) && helps(it));
        candidates.max_by_key(|it| self.preemption_order(it)).map(|it| it.arrival)
    }

    /// Admits a waiting sequence of a tenant that is below its share, at the cost of tenants that
    /// are above theirs. Nobody is preempted unless that makes enough room.
    pub(super) fn admit_by_share(&mut self, arrival: Arrival) -> bool {
        let Some(victims) = self.victims_by_share(&self.parked[&arrival]) else { return false };
        victims.into_iter().for_each(|victim| self.preempt(victim));
        self.parked.entry(arrival).and_modify(|sequence| sequence.queueing.last_needs.clear());
        self.try_admit(arrival, self.running.len())
    }

    fn victims_by_share(&self, claimant: &Sequence) -> Option<Vec<Arrival>> {
        let (queue, tenant) = (&self.waiting[ServiceClass::Foreground], claimant.tenant());
        if queue.running() == queue.running_of(tenant)
            || !self.may_run(tenant)
            || !self.can_preempt()
        {
            return None;
        }
        let mut tenants = BTreeMap::<TenantId, (Usage, BinaryHeap<_>)>::new();
        for sequence in self.admitted().filter(|it| it.class == ServiceClass::Foreground) {
            let (usage, order) = tenants.entry(sequence.tenant()).or_default();
            usage.add(self.usage(sequence), 1.0);
            order.push(self.preemption_order(sequence));
        }
        let (mut claim, _) = tenants.remove(&tenant).unwrap_or_default();
        claim.add(self.usage(claimant), 1.0);
        // The margin absorbs the rounding of the sums.
        let claimed = claim.share(queue.weight(tenant)) * (1.0 - 1e-9);

        let (mut victims, mut released, mut needs) = (Vec::new(), ReleasedBlocks::default(), None);
        let mut growing = self.running.len();
        loop {
            let candidates = tenants.iter().filter_map(|(&tenant, (usage, order))| {
                let (.., arrival) = order.peek()?;
                let victim = self.running.get(arrival).unwrap_or_else(|| &self.parked[arrival]);
                let (mut left, weight) = (*usage, queue.weight(tenant));
                left.add(self.usage(victim), -1.0);
                let stays_ahead = left.share(weight) >= claimed;
                let candidate = (stays_ahead, usage.share(weight), victim, left);
                self.may_preempt(claimant, victim, stays_ahead).then_some(candidate)
            });
            let (.., victim, left) = candidates
                .max_by(|one, other| one.0.cmp(&other.0).then(one.1.total_cmp(&other.1)))?;
            let (usage, order) = tenants.get_mut(&victim.tenant()).expect("it has a sequence");
            *usage = left;
            order.pop();
            victims.push(victim.arrival);
            victim.count_released(&self.cache, &mut released);
            growing -= usize::from(self.running.contains_key(&victim.arrival));

            let needs = needs.get_or_insert_with(|| {
                let hit = self.cache.look_up(claimant.namespace, claimant.skippable());
                self.cache.needs(&self.extend_hit(claimant, hit), claimant.data.ahead().end)
            });
            if self.cache.has_room_after(&released, needs, growing) {
                return Some(victims);
            }
        }
    }

    /// If the victim's tenant `stays_ahead` of the claimant's, it cannot take the place back, so
    /// nothing thrashes. Otherwise the two take turns, and only so that neither is shut out.
    fn may_preempt(&self, claimant: &Sequence, victim: &Sequence, stays_ahead: bool) -> bool {
        let queue = &self.waiting[ServiceClass::Foreground];
        let is_shut_out = queue.running_of(claimant.tenant()) == 0;
        let is_served_less = queue.served(claimant.tenant()) <= queue.served(victim.tenant());
        if stays_ahead {
            return is_shut_out || is_served_less;
        }
        let factor = if claimant.has_started() { RESUMED_SLICE_FACTOR } else { 1 };
        let sampled = victim.data.sampled_since_admission();
        let time_slice = MIN_TIME_SLICE.max((victim.data.len() - sampled) / TOKENS_PER_SLICE_TOKEN);
        is_shut_out && is_served_less && sampled >= factor * time_slice
    }

    /// A submission may come at any time, but a sequence can give up its memory only when a plan
    /// could be made.
    fn can_preempt(&self) -> bool {
        self.plans.allow_another()
    }

    /// The running sequences and the followers.
    fn admitted(&self) -> impl Iterator<Item = &Sequence> {
        self.running.values().chain(self.following.keys().map(|arrival| &self.parked[arrival]))
    }

    /// The highest goes first. A follower has computed nothing, so it loses nothing.
    fn preemption_order(&self, sequence: &Sequence) -> (bool, i32, Arrival) {
        (
            self.following.contains_key(&sequence.arrival),
            sequence.queueing.priority,
            sequence.arrival,
        )
    }

    fn usage(&self, sequence: &Sequence) -> Usage {
        let sequences = 1.0 / self.config.max_num_seqs() as f64;
        Usage { sequences, memory: self.cache.part_taken_by(sequence.data.len()) }
    }
}
