//! What the host asks for one row of logits, and what it gets back.

use bytemuck::{Pod, Zeroable};

/// The fields apply in order.
#[derive(Clone, Debug, Default)]
pub struct Draw {
    /// For distinct tokens inside the vocabulary.
    pub edits: Vec<Edit>,
    /// A bit for each token that may be drawn. Words that are missing count as zero.
    pub allowed: Option<Vec<u32>>,
    pub rules: Rules,
}

/// Adds `bias` to a token's logit, weakens the sum by the factor `repeat`, and subtracts `penalty`.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Edit {
    pub token: u32,
    pub bias: f32,
    pub repeat: f32,
    pub penalty: f32,
}

/// The filters apply in order, each to the probabilities of what the others left. The default
/// takes the likeliest token.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Rules {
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
    pub alternatives: u32,
    /// If inside the vocabulary, this token is reported and nothing is drawn.
    pub given: u32,
}

/// Logprobs are those of the raw logits.
#[derive(Clone, Debug, PartialEq)]
pub struct Drawn {
    pub token: u32,
    pub logprob: f32,
    /// In bits, among the tokens that it was drawn from. `None` if the edits and the mask left no
    /// token, and `token` is then arbitrary.
    pub surprise: Option<f32>,
    pub alternatives: Vec<(u32, f32)>,
}

impl Default for Rules {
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
            alternatives: 0,
            given: u32::MAX,
        }
    }
}

impl Edit {
    pub fn apply(&self, logit: f32) -> f32 {
        let biased = logit + self.bias;
        (if biased > 0.0 { biased / self.repeat } else { biased * self.repeat }) - self.penalty
    }
}

impl Draw {
    /// Brings it within the vocabulary, and turns off what cannot matter.
    pub(super) fn settle(&mut self, vocabulary: u32) {
        if let Some(allowed) = &mut self.allowed {
            allowed.resize(vocabulary.div_ceil(u32::BITS) as usize, 0);
        }
        let rules = &mut self.rules;
        // These ask for one token, even among ties.
        if rules.top_k <= 1 {
            rules.typical_p = 1.0;
        }
        if rules.top_k <= 1 || rules.top_p <= 0.0 {
            (rules.temperature, rules.xtc_threshold, rules.top_p) = (0.0, 1.0, 1.0);
        }
        if rules.temperature == 0.0 {
            rules.mirostat = 0;
            if rules.typical_p >= 1.0 && !rules.uses_xtc() {
                *rules = Rules {
                    alternatives: rules.alternatives,
                    given: rules.given,
                    ..Rules::default()
                };
            }
        }
        rules.top_k = rules.top_k.min(vocabulary);
        rules.alternatives = rules.alternatives.min(vocabulary);
    }

    /// Whether the likeliest raw token wins, once settled.
    pub(super) fn is_plain(&self) -> bool {
        let Self { edits, allowed, rules } = self;
        edits.is_empty()
            && allowed.is_none()
            && rules.temperature == 0.0
            && rules.typical_p >= 1.0
            && !rules.uses_xtc()
    }
}

impl Rules {
    pub(super) fn uses_xtc(&self) -> bool {
        self.xtc_threshold <= 0.5
    }

    /// Whether anything is dropped that takes more than the highest logit to find.
    pub(super) fn filters(&self, vocabulary: usize) -> bool {
        self.top_n_sigma > 0.0
            || (self.top_k as usize) < vocabulary
            || self.typical_p < 1.0
            || self.top_p < 1.0
            || self.uses_xtc()
            || self.mirostat != 0
    }
}
