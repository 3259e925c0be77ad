//! Admission: which waiting sequences start running.

use super::Scheduler;
use crate::ServiceClass::{Background, Foreground};
use crate::cache::{Hit, Segment, common_prefix};
use crate::sequence::{Arrival, Sequence};
use crate::{BLOCK_TOKENS, ServiceClass, TenantId};

/// Waiting for a leader, or cutting a chunk short, costs a step. It must save this many tokens.
const MIN_SAVED_TOKENS: usize = BLOCK_TOKENS;

/// A sequence that counts toward `max_num_seqs` but has no memory yet, because another sequence,
/// its leader, is computing its prefix.
#[derive(Clone, Copy, Debug)]
pub struct Follower {
    leader: Arrival,
    /// The position that the leader has to reach.
    until: usize,
}

impl Scheduler {
    pub(super) fn restart_as_long(&mut self, arrival: Arrival) {
        if self.running.contains_key(&arrival) {
            self.send_back(arrival);
        }
        self.parked.get_mut(&arrival).expect("it is parked").become_long();
    }

    pub(super) fn send_back(&mut self, arrival: Arrival) {
        let mut sequence = self.running.remove(&arrival).expect("it is running");
        sequence.stop_running(&mut self.cache);
        self.waiting[sequence.class].stop_running(&sequence);
        self.enqueue(sequence);
    }

    /// Admits in queue order until a sequence does not fit, so that smaller ones do not starve it.
    /// Only a tenant with nothing running may pass it.
    ///
    /// Each admission leaves a spare block for every running sequence. Otherwise the next of them
    /// to grow would preempt the newcomer, and its prefill would be computed for nothing.
    pub(super) fn admit_waiting(&mut self) {
        self.wake_followers();
        self.update_background_turn();
        while self.admit_next() {}
    }

    fn admit_next(&mut self) -> bool {
        let turn = self.waiting_turn();
        if turn.is_some_and(|turn| self.admit_over_background(turn)) {
            return true;
        }
        let queue = &self.waiting[Foreground];
        let Some(front) = queue.front() else {
            let front = self.waiting[Background].front().filter(|_| !self.has_foreground_running());
            return front.is_some_and(|front| self.try_admit(front, self.running.len()));
        };
        let front = Some(front).filter(|_| !(turn.is_some() && self.background.is_overdue()));
        let shut_out = queue.front_of_shut_out().filter(|&it| Some(it) != front);
        let mut claimants = front.into_iter().chain(shut_out);
        claimants.any(|it| self.admit_over_background(it) || self.admit_by_share(it))
    }

    /// Whether a new sequence of this class would have to queue behind others.
    pub(super) fn is_opposed(&self, class: ServiceClass) -> bool {
        let yields = self.has_foreground_running() || self.waiting[Background].front().is_some();
        self.waiting[Foreground].front().is_some()
            || self.waiting_turn().is_some()
            || class == Background && yields
    }

    fn waiting_turn(&self) -> Option<Arrival> {
        let turn = self.background.current().filter(|&turn| self.is_waiting(turn))?;
        self.may_run(self.parked[&turn].tenant()).then_some(turn)
    }

    pub(super) fn is_waiting(&self, arrival: Arrival) -> bool {
        self.parked.contains_key(&arrival) && !self.following.contains_key(&arrival)
    }

    pub(super) fn may_run(&self, tenant: TenantId) -> bool {
        self.waiting.may_run(tenant)
    }

    /// Readmits, ahead of the queue, the followers whose leader has computed their prefix
    /// or stopped.
    fn wake_followers(&mut self) {
        let woken: Vec<_> = (self.following)
            .extract_if(.., |_, Follower { leader, until }| {
                !self.running.get(leader).is_some_and(|leader| leader.will_publish(*until))
            })
            .collect();
        for (arrival, _) in woken {
            self.requeue_follower(arrival);
            if !self.sits_out(&self.parked[&arrival]) {
                self.try_admit(arrival, 0);
            }
        }
    }

    pub(super) fn requeue_follower(&mut self, arrival: Arrival) {
        let sequence = &self.parked[&arrival];
        self.waiting[sequence.class].stop_running(sequence);
        self.waiting[sequence.class].push(sequence);
    }

    /// Admits a waiting sequence, if that leaves room for `growing` others to grow.
    pub(super) fn try_admit(&mut self, arrival: Arrival, growing: usize) -> bool {
        let sequence = &self.parked[&arrival];
        let may_run = self.running.len() + self.following.len() < self.config.max_num_seqs()
            && self.may_run(sequence.tenant());
        if !may_run || !self.cache.has_room(&sequence.queueing.last_needs, growing) {
            return false;
        }
        let hit = self.cache.look_up(sequence.namespace, sequence.skippable());
        if let Some(follower) = self.find_leader(sequence, &hit) {
            self.follow(arrival, follower);
            return true;
        }
        let hit = self.extend_hit(sequence, hit);
        // Reserve blocks for the whole prompt, so that two half-computed prompts never deadlock.
        let needs = self.cache.needs(&hit, sequence.data.ahead().end);
        if !self.cache.has_room(&needs, growing) {
            self.parked.entry(arrival).and_modify(|sequence| sequence.queueing.last_needs = needs);
            return false;
        }
        self.start(arrival, &hit);
        true
    }

    /// Finds the running sequence that is about to compute the most of what the cache lacks. It
    /// must be the older of the two, so that no stream of new requests can keep a follower waiting.
    fn find_leader(&self, sequence: &Sequence, hit: &Hit) -> Option<Follower> {
        let least = hit.tokens + MIN_SAVED_TOKENS;
        let lacking = sequence.skippable().get(hit.tokens..least)?;
        let older = self.running.range(..sequence.arrival).map(|(_, leader)| leader);
        older
            .filter(|leader| leader.will_publish(leader.data.prompt().len()))
            .filter(|leader| leader.data.prompt().get(hit.tokens..least) == Some(lacking))
            .filter(|leader| leader.namespace == sequence.namespace)
            .filter(|leader| leader.class == Foreground || self.is_yielding(sequence))
            .filter_map(|leader| {
                let shared = common_prefix(leader.data.prompt(), sequence.skippable());
                let until = self.cache.reusable(shared);
                let follower = Follower { leader: leader.arrival, until };
                (until >= least && leader.will_publish(until)).then_some(follower)
            })
            .max_by_key(|follower| follower.until)
    }

    fn follow(&mut self, arrival: Arrival, follower: Follower) {
        let leader = self.running.get_mut(&follower.leader).expect("a leader is running");
        leader.snapshots.add_branch_point(follower.until);
        let sequence = self.parked.get_mut(&arrival).expect("a follower is parked");
        self.waiting[sequence.class].admit(sequence, follower.until);
        sequence.queueing.last_needs.clear();
        self.following.insert(arrival, follower);
    }

    fn start(&mut self, arrival: Arrival, hit: &Hit) {
        let mut sequence = self.unpark(arrival);
        self.waiting[sequence.class].admit(&mut sequence, hit.tokens);
        // A preempted sequence finds its own blocks, which count as neither a hit, a reuse
        // nor a branch point.
        let is_new = !sequence.has_started();
        if is_new {
            // What has to be loaded counts once it has come.
            if hit.missing.is_none() {
                sequence.queueing.prompt_charge.cached_tokens = Some(hit.tokens);
                self.totals.cache_hit_tokens += hit.tokens as u64;
            }
            let matched_blocks = hit.seen - hit.seen % BLOCK_TOKENS;
            self.totals.unsnapshotted_tokens += matched_blocks.saturating_sub(hit.tokens) as u64;
            if hit.seen >= hit.tokens + MIN_SAVED_TOKENS {
                sequence.snapshots.add_branch_point(hit.seen);
            }
        }
        let segment = if is_new { Segment::Protected } else { Segment::Probationary };
        sequence.start_running(&mut self.cache, hit, segment, self.plans.count);
        self.begin_load(&mut sequence, hit);
        self.running.insert(arrival, sequence);
    }
}
