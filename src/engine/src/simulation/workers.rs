//! A worker pool whose jobs finish at seeded times, often too late for their step.

use std::time::{Duration, Instant};

use rand::RngExt;
use slabserve_core::SeqId;

use super::workload::{Rng, pick};
use crate::workers::{Job, Owner, Prepared, WorkerPool};

pub struct FakePool {
    rng: Rng,
    /// The chance that no job has finished when the loop asks.
    late_chance: f64,
    jobs: Vec<(SeqId, Job)>,
    now: Instant,
}

impl FakePool {
    pub fn boxed(mut rng: Rng) -> Box<dyn WorkerPool> {
        let late_chance = pick(&mut rng, &[0.0, 0.05, 0.5]);
        Box::new(Self { rng, late_chance, jobs: Vec::new(), now: Instant::now() })
    }
}

impl WorkerPool for FakePool {
    fn spawn(&mut self, _: Owner, seq: SeqId, job: Job) {
        self.jobs.push((seq, job));
    }

    /// Half of the jobs have already begun, and finish all the same.
    fn cancel(&mut self, _: Owner, seq: SeqId) {
        self.jobs.retain(|(other, _)| *other != seq || seq.0.is_multiple_of(2));
    }

    fn receive(&mut self, timeout: Duration) -> Option<(SeqId, Prepared)> {
        if self.jobs.is_empty() || self.rng.random_bool(self.late_chance) {
            self.now += timeout + Duration::from_millis(10);
            return None;
        }
        let (seq, job) = self.jobs.remove(self.rng.random_range(0..self.jobs.len()));
        Some((seq, job()))
    }

    fn now(&self) -> Instant {
        self.now
    }
}
