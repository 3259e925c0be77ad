//! How a request's tokens are drawn.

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
