//! DRY: penalises each token that would extend a run which has occurred before.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::request::{Breakers, Dry, TokenId};

/// A longer run counts as this long, which bounds the search for a breaker in the prompt.
const LONGEST_RUN: usize = 1024;

/// This acts as a ban, but is finite because a grammar may leave no other token.
const HIGHEST_PENALTY: f32 = 1e9;

#[derive(Clone)]
pub struct DryState {
    multiplier: f32,
    base: f32,
    allowed_length: usize,
    window: usize,
    breakers: Option<Arc<dyn Breakers>>,
    /// The number of tokens since the last breaker, up to [`LONGEST_RUN`].
    unbroken: usize,
}

impl DryState {
    pub fn new(dry: &Dry, breakers: Option<Arc<dyn Breakers>>, prompt: &[TokenId]) -> Self {
        let &Dry { multiplier, base, allowed_length, window, .. } = dry;
        let window = if multiplier == 0.0 { 0 } else { window };
        let mut repeats = Self { multiplier, base, allowed_length, window, breakers, unbroken: 0 };
        let ends = (1..=prompt.len()).rev().take(window.min(LONGEST_RUN));
        repeats.unbroken = ends.take_while(|&end| !repeats.breaks(&prompt[..end])).count();
        repeats
    }

    /// Updates the state with the last token of `history`.
    pub fn push(&mut self, history: &[TokenId]) {
        self.unbroken = if self.breaks(history) { 0 } else { LONGEST_RUN.min(self.unbroken + 1) };
    }

    pub fn penalties(&self, history: &[TokenId]) -> impl Iterator<Item = (TokenId, f32)> {
        let window = if self.unbroken < self.allowed_length { 0 } else { self.window };
        let backwards: Vec<_> = history.iter().rev().take(window).copied().collect();
        let mut longest = BTreeMap::new();
        for (back, run) in prefix_matches(&backwards).into_iter().enumerate().skip(1) {
            if let Some(excess) = run.min(self.unbroken).checked_sub(self.allowed_length) {
                let most = longest.entry(backwards[back - 1]).or_insert(excess);
                *most = excess.max(*most);
            }
        }
        longest.into_iter().filter(|&(token, _)| !self.breaks(&[token])).map(|(token, excess)| {
            (token, HIGHEST_PENALTY.min(self.multiplier * self.base.powi(excess as i32)))
        })
    }

    fn breaks(&self, tokens: &[TokenId]) -> bool {
        self.breakers.as_ref().is_some_and(|breakers| breakers.end(tokens))
    }
}

/// For each later position, the length of its common prefix with `tokens`: the Z-algorithm.
fn prefix_matches(tokens: &[TokenId]) -> Vec<usize> {
    let mut lengths = vec![0; tokens.len()];
    // The match that reaches furthest so far.
    let mut known = 0..0;
    for start in 1..tokens.len() {
        let inherited = if known.contains(&start) {
            lengths[start - known.start].min(known.end - start)
        } else {
            0
        };
        let pairs = tokens[inherited..].iter().zip(&tokens[start + inherited..]);
        lengths[start] = inherited + pairs.take_while(|(a, b)| a == b).count();
        if start + lengths[start] > known.end {
            known = start..start + lengths[start];
        }
    }
    lengths
}
