//! The requests of a run: seeded lengths and arrivals, around fresh random token ids.

use std::ops::RangeInclusive;
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::BenchOptions;

pub struct Workload {
    pub jobs: Vec<Job>,
    /// When each job is due, measured from the start of the run. `None` in a closed loop.
    pub arrivals: Option<Vec<Duration>>,
    shared_prefix: Vec<u32>,
    token_ids: RangeInclusive<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Job {
    /// Prompt length, without the shared prefix.
    pub prompt_tokens: u32,
    pub reply_tokens: u32,
}

impl Workload {
    pub fn new(options: &BenchOptions) -> Self {
        // Use a named generator, because `StdRng` may change between releases and the lengths with
        // it.
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(options.seed);
        let jobs: Vec<Job> = (0..options.request_count())
            .map(|_| Job {
                prompt_tokens: rng.random_range(options.prompt.clone()),
                reply_tokens: rng.random_range(options.reply.clone()),
            })
            .collect();
        Self {
            arrivals: options.rate.map(|rate| poisson_arrivals(rate, jobs.len(), &mut rng)),
            jobs,
            shared_prefix: fresh_ids(&options.token_ids, options.shared).collect(),
            token_ids: options.token_ids.clone(),
        }
    }

    /// Builds the prompt on demand, so that a long run does not hold all its prompts in memory.
    pub fn prompt(&self, job: Job) -> Vec<u32> {
        let own = fresh_ids(&self.token_ids, job.prompt_tokens);
        self.shared_prefix.iter().copied().chain(own).collect()
    }
}

fn fresh_ids(ids: &RangeInclusive<u32>, count: u32) -> impl Iterator<Item = u32> {
    let mut rng = rand::rng();
    (0..count).map(move |_| rng.random_range(ids.clone()))
}

/// The first request arrives at once, and the gaps after it are exponential.
fn poisson_arrivals(rate: f64, count: usize, rng: &mut Xoshiro256PlusPlus) -> Vec<Duration> {
    let mut gap = || Duration::from_secs_f64((1.0 - rng.random::<f64>()).ln().abs() / rate);
    std::iter::successors(Some(Duration::ZERO), |last| Some(*last + gap())).take(count).collect()
}
