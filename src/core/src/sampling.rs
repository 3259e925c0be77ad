//! What the host asks for one row of logits, and what it gets back.

use bytemuck::{Pod, Zeroable};

/// The fields apply in order.
#[derive(Clone, Debug, Default)]
pub struct SamplingInput {
    /// For distinct tokens inside the vocabulary.
    pub adjustments: Vec<LogitAdjustment>,
    /// A bit for each token that may be drawn. Words that are missing count as zero.
    pub allowed: Option<Vec<u32>>,
    pub params: SamplerParams,
}

/// Adds `bias` to a token's logit, weakens the sum by the factor `repeat`, and subtracts `penalty`.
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
    /// At least one. The size of the vocabulary or more is off.
    pub top_k: u32,
    /// Keeps those nearest the expected logit, up to the one that crosses this share. One is off.
    pub typical_p: f32,
    /// Keeps the likeliest, up to the one that crosses this share. One is off.
    pub top_p: f32,
    /// Zero is off.
    pub min_p: f32,
    /// Of those at least this likely, keeps only the least. Above a half is off.
    pub xtc_threshold: f32,
    /// Zero is greedy.
    pub temperature: f32,
    /// 1 or 2; zero is off.
    pub mirostat: u32,
    /// Mirostat's bound on surprise, in bits.
    pub mirostat_mu: f32,
    /// In `0..1`.
    pub uniform: f32,
    /// How many of the likeliest tokens to report.
    pub top_logprobs: u32,
    /// If inside the vocabulary, this token is reported and nothing is drawn.
    pub forced_token: u32,
}

/// Logprobs are those of the raw logits.
#[derive(Clone, Debug, PartialEq)]
pub struct SampledToken {
    pub token: u32,
    pub logprob: f32,
    /// In bits, among the tokens that it was drawn from. `None` if the edits and the mask left no
    /// token, and `token` is then arbitrary.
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
    /// Brings it within the vocabulary, and turns off what cannot matter.
    pub fn normalize(&mut self, vocabulary: u32) {
        if let Some(allowed) = &mut self.allowed {
            allowed.resize(vocabulary.div_ceil(u32::BITS) as usize, 0);
        }
        let params = &mut self.params;
        // These ask for one token, even among ties.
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

    /// Whether the likeliest raw token wins, once settled.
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

    /// Whether anything is dropped that takes more than the highest logit to find.
    pub fn filters(&self, vocabulary: usize) -> bool {
        self.top_n_sigma > 0.0
            || (self.top_k as usize) < vocabulary
            || self.typical_p < 1.0
            || self.top_p < 1.0
            || self.uses_xtc()
            || self.mirostat != 0
    }
}
