//! Decides how long drafts should be. Costs are counted in tokens, as in [`crate::StepCost`].

use std::iter::successors;

use slabserve_core::TokenId;

use super::common_length;
use crate::EngineConfig;

/// A draft token that is less likely than this is never computed.
const MIN_CHANCE: f32 = 0.2;
/// Drafts stop steps from overlapping, so there they must add this share of a token to each row.
const OVERLAP_GAIN: f32 = 0.25;

const INITIAL_RATE: f32 = 0.75;
/// The weight of the newest token in an acceptance rate.
const SMOOTHING: f32 = 0.125;
/// A low rate recovers this much for each token that had no draft, so that drafts are tried again.
const RECOVERY: f32 = 1.0 / 64.0;

pub struct SpeculationPolicy {
    pub max_draft_tokens: usize,
    /// Drafts fill a step only up to this many tokens.
    pub max_batch_tokens: usize,
    pub weights_cost: f32,
    pub overlap: bool,
}

impl SpeculationPolicy {
    pub fn new(config: &EngineConfig) -> Self {
        Self {
            max_draft_tokens: config.max_draft_tokens(),
            max_batch_tokens: config.max_speculative_batch(),
            weights_cost: config.speculation.step_cost.weights,
            overlap: config.overlap,
        }
    }

    /// How many draft tokens a step of this size can take.
    pub fn budget(&self, tokens: usize) -> usize {
        self.max_batch_tokens.saturating_sub(tokens)
    }

    /// The chances of up to `most` draft tokens, for as long as each beats what a step of `rows`
    /// yields without it. Making one draft token takes the share `cost` of a step.
    pub fn chances(&self, of: &AcceptanceRate, rows: usize, cost: f32, most: usize) -> Vec<f32> {
        let least = MIN_CHANCE.max(rows as f32 / (self.weights_cost + rows as f32) + cost);
        let chances = successors(Some(of.rate), |chance| Some(chance * of.rate));
        chances.take(most).take_while(|&chance| chance >= least).collect()
    }

    /// Whether drafts that are expected to gain this many tokens are worth making.
    pub fn is_worthwhile(&self, gain: f32, rows: usize) -> bool {
        gain > if self.overlap { OVERLAP_GAIN * rows as f32 } else { 0.0 }
    }

    /// Whether what drafts might save a sequence outweighs holding up the other rows for `cost`.
    pub fn affords(&self, cost: f32, rows: usize, tokens_left: usize) -> bool {
        cost * (rows - 1) as f32 <= tokens_left as f32 * self.weights_cost / 2.0
    }
}

/// Cuts drafts, given as their tokens' chances, to the `budget` likeliest tokens of them all.
pub fn keep_likeliest<'a>(budget: usize, drafts: impl Iterator<Item = &'a mut Vec<f32>>) {
    let mut drafts: Vec<_> = drafts.collect();
    let tokens = drafts.iter().enumerate().flat_map(|(at, it)| it.iter().map(move |&it| (it, at)));
    let mut tokens: Vec<_> = tokens.collect();
    tokens.sort_by(|one, other| other.0.total_cmp(&one.0));
    for &(_, draft) in tokens.iter().skip(budget) {
        drafts[draft].pop();
    }
}

/// How often one source's draft tokens for one sequence have lately been right.
pub struct AcceptanceRate {
    /// The chance of a token, if those before it were right.
    rate: f32,
    /// The length of the history at the last update, and the draft that follows it.
    history_len: usize,
    draft: Vec<TokenId>,
}

impl Default for AcceptanceRate {
    fn default() -> Self {
        Self { rate: INITIAL_RATE, history_len: 0, draft: Vec::new() }
    }
}

impl AcceptanceRate {
    /// Compares the last draft with what has been sampled since.
    pub fn update(&mut self, history: &[TokenId]) {
        let (sampled, draft) = (&history[self.history_len..], std::mem::take(&mut self.draft));
        self.history_len = history.len();
        if draft.is_empty() && self.rate < INITIAL_RATE {
            self.rate += (INITIAL_RATE - self.rate) * (RECOVERY * sampled.len() as f32).min(1.0);
        }
        let right = common_length(&draft, sampled);
        self.rate = 1.0 - (1.0 - self.rate) * (1.0 - SMOOTHING).powi(right as i32);
        if right < draft.len().min(sampled.len()) {
            self.rate *= 1.0 - SMOOTHING;
        }
    }

    /// Notes the draft that follows the history of the last update.
    pub fn expect(&mut self, draft: Vec<TokenId>) {
        self.draft = draft;
    }
}
