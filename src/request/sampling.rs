//! How a request's tokens are drawn.

use super::{Failure, SamplingOptions};

/// Dividing by less than this would overflow, and the draw is all but greedy anyway.
const LOWEST_TEMPERATURE: f32 = 1e-5;

/// llama-server reports a seed of -1 as an unsigned 32-bit number, and clients send that back.
const RANDOM_SEEDS: [i64; 2] = [-1, u32::MAX as i64];

/// Settled values. Filters apply in the order top-k, top-p, min-p; temperature comes last.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    temperature: f32,
    top_k: Option<usize>,
    top_p: f32,
    min_p: f32,
    seed: u64,
    logprobs: Option<usize>,
}

impl Sampling {
    /// The most alternatives that a request may ask for at each position.
    pub const MAX_LOGPROBS: usize = 20;

    /// Checks the options and gives the unset ones their neutral values.
    pub fn resolve(options: SamplingOptions) -> Result<Self, Failure> {
        let SamplingOptions { temperature, top_k, top_p, min_p, seed, n_probs } = options;
        let temperature = temperature.unwrap_or(1.0);
        if !temperature.is_finite() {
            return Err(Failure::invalid("temperature", "must be a finite number"));
        }
        if let Some(count) = n_probs.filter(|&count| count > Self::MAX_LOGPROBS) {
            let problem = format!("must be at most {}, not {count}", Self::MAX_LOGPROBS);
            return Err(Failure::invalid("n_probs", problem));
        }
        Ok(Self {
            temperature: if temperature < LOWEST_TEMPERATURE { 0.0 } else { temperature },
            top_k: top_k.and_then(|k| usize::try_from(k).ok()).filter(|&k| k > 0),
            top_p: probability("top_p", top_p.unwrap_or(1.0))?,
            min_p: probability("min_p", min_p.unwrap_or(0.0))?,
            seed: seed
                .filter(|seed| !RANDOM_SEEDS.contains(seed))
                .map_or_else(rand::random, i64::cast_unsigned),
            logprobs: n_probs,
        })
    }

    /// Zero is greedy.
    pub fn temperature(&self) -> f32 {
        self.temperature
    }

    /// At least one. May exceed the vocabulary.
    pub fn top_k(&self) -> Option<usize> {
        self.top_k
    }

    /// In `0..=1`; one is off.
    pub fn top_p(&self) -> f32 {
        self.top_p
    }

    /// In `0..=1`; zero is off.
    pub fn min_p(&self) -> f32 {
        self.min_p
    }

    /// The request's own, or else a fresh random one.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// How many alternatives to report beside each token's own logprob.
    pub fn logprobs(&self) -> Option<usize> {
        self.logprobs
    }
}

fn probability(field: &str, value: f32) -> Result<f32, Failure> {
    if (0.0..=1.0).contains(&value) {
        Ok(value)
    } else {
        Err(Failure::invalid(field, format!("must be between 0 and 1, not {value}")))
    }
}
