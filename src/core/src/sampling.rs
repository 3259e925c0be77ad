//! The sampler's input and output for one row of logits.

use bytemuck::{Pod, Zeroable};

/// How to sample from one row of logits. The fields apply in order.
#[derive(Clone, Debug, Default)]
pub struct SamplingInput {
    /// Each adjustment must name a different token, inside the vocabulary.
    pub adjustments: Vec<LogitAdjustment>,
    /// A bit for each token that may be sampled. Words that are missing count as zero.
    pub allowed: Option<Vec<u32>>,
    pub params: SamplerParams,
}

/// Adds `bias` to a token's logit, applies the repetition penalty `repeat` to the sum, and
/// subtracts `penalty`.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct LogitAdjustment {
    pub token: u32,
    pub bias: f32,
    pub repeat: f32,
    pub penalty: f32,
}

/// The filters apply in order, each to the probabilities of what the others left. The default
/// takes the likeliest token.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct SamplerParams {
    /// Keeps logits within this many standard deviations of the highest. Zero is off.
    pub top_n_sigma: f32,
    /// Keeps this many of the likeliest tokens, at least one. The vocabulary's size or more is off.
    pub top_k: u32,
    /// Keeps the tokens nearest the expected logit, up to the one that crosses this probability
    /// mass. One is off.
    pub typical_p: f32,
    /// Keeps the likeliest tokens, up to the one that crosses this probability mass. One is off.
    pub top_p: f32,
    /// Keeps the tokens whose probability is at least this fraction of the highest. Zero is off.
    pub min_p: f32,
    /// Of the tokens at least this likely, XTC keeps only the least likely. Above a half is off.
    pub xtc_threshold: f32,
    /// Zero is greedy.
    pub temperature: f32,
    /// The version of Mirostat, 1 or 2. Zero is off.
    pub mirostat: u32,
    /// Mirostat's bound on surprise, in bits.
    pub mirostat_mu: f32,
    /// The random number that picks the token, in `0..1`.
    pub uniform: f32,
    /// How many of the likeliest tokens to report.
    pub top_logprobs: u32,
    /// If inside the vocabulary, this token is reported and nothing is sampled.
    pub forced_token: u32,
}

/// The sampler's result for one row. Logprobs are those of the raw logits.
#[derive(Clone, Debug, PartialEq)]
pub struct SampledToken {
    pub token: u32,
    pub logprob: f32,
    /// The token's surprise in bits, among the tokens that it was sampled from. `None` if the logit
    /// adjustments and the mask left no token, and `token` is then arbitrary.
    pub surprise: Option<f32>,
    pub top_logprobs: Vec<(u32, f32)>,
}

impl Default for SamplerParams {
    fn default() -> Self {
        Self {
            top_n_sigma: 0.0,
            top_k: u32::MAX,
            typical_p: 1.0,
            top_p: 1.0,
            min_p: 0.0,
            xtc_threshold: 1.0,
            temperature: 0.0,
            mirostat: 0,
            mirostat_mu: 0.0,
            uniform: 0.0,
            top_logprobs: 0,
            forced_token: u32::MAX,
        }
    }
}

impl LogitAdjustment {
    pub fn apply(&self, logit: f32) -> f32 {
        let biased = logit + self.bias;
        (if biased > 0.0 { biased / self.repeat } else { biased * self.repeat }) - self.penalty
    }
}

impl SamplingInput {
    /// Clamps the input to the vocabulary, and turns off the filters that cannot change the result.
    pub fn normalize(&mut self, vocabulary: u32) {
        if let Some(allowed) = &mut self.allowed {
            allowed.resize(vocabulary.div_ceil(u32::BITS) as usize, 0);
        }
        let params = &mut self.params;
        // These settings ask for exactly one token, even among ties.
        if params.top_k <= 1 {
            params.typical_p = 1.0;
        }
        if params.top_k <= 1 || params.top_p <= 0.0 {
            (params.temperature, params.xtc_threshold, params.top_p) = (0.0, 1.0, 1.0);
        }
        if params.temperature == 0.0 {
            params.mirostat = 0;
            if params.typical_p >= 1.0 && !params.uses_xtc() {
                *params = SamplerParams {
                    top_logprobs: params.top_logprobs,
                    forced_token: params.forced_token,
                    ..SamplerParams::default()
                };
            }
        }
        params.top_k = params.top_k.min(vocabulary);
        params.top_logprobs = params.top_logprobs.min(vocabulary);
    }

    /// Whether sampling is just the argmax of the raw logits. Call [`Self::normalize`] first.
    pub fn is_plain(&self) -> bool {
        let Self { adjustments, allowed, params } = self;
        adjustments.is_empty()
            && allowed.is_none()
            && params.temperature == 0.0
            && params.typical_p >= 1.0
            && !params.uses_xtc()
    }
}

impl SamplerParams {
    pub fn uses_xtc(&self) -> bool {
        self.xtc_threshold <= 0.5
    }

    /// Whether any filter is on that needs more than the highest logit to find its cutoff.
    pub fn filters(&self, vocabulary: usize) -> bool {
        self.top_n_sigma > 0.0
            || (self.top_k as usize) < vocabulary
            || self.typical_p < 1.0
            || self.top_p < 1.0
            || self.uses_xtc()
            || self.mirostat != 0
    }
}
