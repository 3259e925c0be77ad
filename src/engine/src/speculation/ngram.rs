//! N-gram speculation: finds the end of the history earlier in it, and proposes what followed
//! there.

use std::collections::HashMap;
use std::iter::successors;

use slabserve_core::TokenId;

use super::common_length;

const SHORTEST_MATCH: usize = 2;
/// A longer match counts as this long.
const LONGEST_MATCH: usize = 128;
/// Only the latest occurrences of a pair are compared.
const MOST_CANDIDATES: usize = 64;

/// Indexes each token pair in a growing history, as a chain of the positions where the pair ends.
#[derive(Default)]
pub struct NgramProposer {
    latest: HashMap<[TokenId; SHORTEST_MATCH], u32>,
    /// For each token pair, where its previous occurrence ended.
    earlier: Vec<Option<u32>>,
}

impl NgramProposer {
    /// Proposes the tokens that followed the longest earlier match, or the latest on a tie. A short
    /// match is often chance, so it gives few draft tokens.
    pub fn propose(&mut self, history: &[TokenId], most: usize) -> Vec<TokenId> {
        for (start, &pair) in history.array_windows().enumerate().skip(self.earlier.len()) {
            self.earlier.push(self.latest.insert(pair, (start + SHORTEST_MATCH) as u32));
        }
        let before = |end: usize| Some(self.earlier[end.checked_sub(SHORTEST_MATCH)?]? as usize);
        let mut best = (0, history.len());
        for end in successors(before(history.len()), |&end| before(end)).take(MOST_CANDIDATES) {
            let newest = history.iter().rev().take(LONGEST_MATCH);
            let matched = common_length(history[..end].iter().rev(), newest);
            if matched > best.0 {
                best = (matched, end);
            }
        }
        let (matched, end) = best;
        // If the match is closer to the end than the draft is long, its continuation repeats.
        history[end..]
            .iter()
            .cycle()
            .take(most.min(2 * matched.saturating_sub(1)))
            .copied()
            .collect()
    }
}
