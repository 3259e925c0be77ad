//! Finds the requests that have waited too long for their first step.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use slabserve_core::SeqId;

pub struct QueueDeadlines {
    pub timeout: Duration,
    /// Oldest first. Some of these requests may have started or ended since.
    arrivals: VecDeque<(Instant, SeqId)>,
}

impl QueueDeadlines {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, arrivals: VecDeque::new() }
    }

    pub fn push(&mut self, seq: SeqId, at: Instant) {
        self.arrivals.push_back((at, seq));
    }

    pub fn pop_overdue(
        &mut self,
        now: Instant,
        is_waiting: impl Fn(SeqId) -> bool,
    ) -> Option<SeqId> {
        while self.arrivals.pop_front_if(|(_, seq)| !is_waiting(*seq)).is_some() {}
        let is_overdue = |at: Instant| now.saturating_duration_since(at) > self.timeout;
        self.arrivals.pop_front_if(|(at, _)| is_overdue(*at)).map(|(_, seq)| seq)
    }
}
