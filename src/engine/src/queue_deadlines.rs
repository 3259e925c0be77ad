//! Which requests have waited too long for their first step.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use slabserve_scheduler::SeqId;

pub struct QueueClock {
    pub patience: Duration,
    /// Oldest first. Some may have started or gone since.
    arrivals: VecDeque<(Instant, SeqId)>,
}

impl QueueClock {
    pub fn new(patience: Duration) -> Self {
        Self { patience, arrivals: VecDeque::new() }
    }

    pub fn push(&mut self, seq: SeqId, at: Instant) {
        self.arrivals.push_back((at, seq));
    }

    pub fn pop_overdue(&mut self, is_waiting: impl Fn(SeqId) -> bool) -> Option<SeqId> {
        while self.arrivals.pop_front_if(|(_, seq)| !is_waiting(*seq)).is_some() {}
        self.arrivals.pop_front_if(|(at, _)| at.elapsed() > self.patience).map(|(_, seq)| seq)
    }
}
