//! How long drafts should be. Costs are counted in tokens: a step takes the time of its own, and of
//! a fixed number more for reading the weights.

use std::iter::successors;

use slabserve_kernels::Device;
use slabserve_scheduler::TokenId;

use super::{DraftOptions, common_length};

/// A draft token that is less likely than this is never computed.
const LEAST_CHANCE: f32 = 0.2;
/// Drafts stop steps from overlapping, so there they must add this share of a token to each row.
const WORTH_OF_OVERLAP: f32 = 0.25;

const FIRST_RATE: f32 = 0.75;
/// The weight of the newest token in a rate.
const LEARNING: f32 = 0.125;
/// A low rate forgets this much for each token that had no guess, so that drafts are tried again.
const FORGETTING: f32 = 1.0 / 64.0;

#[derive(Clone, Copy)]
pub struct Pace {
    /// The most tokens in one draft.
    pub longest: usize,
    weights_cost: f32,
    /// A step of this many tokens is bound by arithmetic, so drafts could gain nothing.
    full_step: usize,
    overlaps: bool,
}

impl Pace {
    pub fn new(options: &DraftOptions, device: Device, overlaps: bool, step_tokens: usize) -> Self {
        let (weights_cost, full_step) = match device {
            Device::Cpu => (8.0, 16),
            Device::Gpu => (192.0, 256),
        };
        let full_step = step_tokens.min(full_step);
        Self { longest: options.longest().min(full_step - 1), weights_cost, full_step, overlaps }
    }

    /// How many draft tokens a step of this size can take.
    pub(super) fn room(&self, tokens: usize) -> usize {
        self.full_step.saturating_sub(tokens)
    }

    /// Those of up to `most` draft tokens that beat what a step yields without them. Making one
    /// takes the share `cost` of a step.
    pub(super) fn chances(&self, of: &Acceptance, rows: usize, cost: f32, most: usize) -> Vec<f32> {
        let least = LEAST_CHANCE.max(rows as f32 / (self.weights_cost + rows as f32) + cost);
        let chances = successors(Some(of.rate), |chance| Some(chance * of.rate));
        chances.take(most).take_while(|&chance| chance >= least).collect()
    }

    /// Whether drafts that are expected to gain this many tokens are worth making.
    pub(super) fn repays(&self, gain: f32, rows: usize) -> bool {
        gain > if self.overlaps { WORTH_OF_OVERLAP * rows as f32 } else { 0.0 }
    }

    /// Whether what drafts might save a sequence outweighs holding up the other rows for `cost`.
    pub(super) fn affords(&self, cost: f32, rows: usize, tokens_left: usize) -> bool {
        cost * (rows - 1) as f32 <= tokens_left as f32 * self.weights_cost / 2.0
    }
}

/// Cuts drafts to the `room` likeliest tokens of them all.
pub fn share<'a>(room: usize, drafts: impl Iterator<Item = &'a mut Vec<f32>>) {
    let mut drafts: Vec<_> = drafts.collect();
    let tokens = drafts.iter().enumerate().flat_map(|(at, it)| it.iter().map(move |&it| (it, at)));
    let mut tokens: Vec<_> = tokens.collect();
    tokens.sort_by(|one, other| other.0.total_cmp(&one.0));
    for &(_, draft) in tokens.iter().skip(room) {
        drafts[draft].pop();
    }
}

/// How often one source's guesses for one sequence have lately been right.
pub struct Acceptance {
    /// The chance of a token, if those before it were right.
    rate: f32,
    /// The length of the history when it was last judged, and the guess at what follows that.
    judged: usize,
    guess: Vec<TokenId>,
}

impl Default for Acceptance {
    fn default() -> Self {
        Self { rate: FIRST_RATE, judged: 0, guess: Vec::new() }
    }
}

impl Acceptance {
    /// Compares the last guess with what has been drawn since.
    pub fn judge(&mut self, history: &[TokenId]) {
        let (drawn, guess) = (&history[self.judged..], std::mem::take(&mut self.guess));
        self.judged = history.len();
        if guess.is_empty() && self.rate < FIRST_RATE {
            self.rate += (FIRST_RATE - self.rate) * (FORGETTING * drawn.len() as f32).min(1.0);
        }
        let right = common_length(&guess, drawn);
        self.rate = 1.0 - (1.0 - self.rate) * (1.0 - LEARNING).powi(right as i32);
        if right < guess.len().min(drawn.len()) {
            self.rate *= 1.0 - LEARNING;
        }
    }

    /// `guess` follows the history that was last judged.
    pub fn expect(&mut self, guess: Vec<TokenId>) {
        self.guess = guess;
    }
}
