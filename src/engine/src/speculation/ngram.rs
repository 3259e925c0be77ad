//! N-gram lookup: where the history's end has occurred before, what followed it may follow again.

use std::collections::HashMap;
use std::iter::successors;

use slabserve_core::TokenId;

use super::common_length;

const SHORTEST_MATCH: usize = 2;
/// A longer match counts as this long.
const LONGEST_MATCH: usize = 128;
/// Only the latest occurrences of a pair are compared.
const MOST_CANDIDATES: usize = 64;

/// Every pair of tokens in one growing history, as chains of the positions where it ends.
#[derive(Default)]
pub struct NgramProposer {
    latest: HashMap<[TokenId; SHORTEST_MATCH], u32>,
    /// For each pair in turn, where the same one last ended before it.
    earlier: Vec<Option<u32>>,
}

impl NgramProposer {
    /// What followed the longest earlier match, or of equals the latest. A short match is often
    /// chance, so it gives few tokens.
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
        // A match that is nearer than the draft is long goes round again.
        history[end..]
            .iter()
            .cycle()
            .take(most.min(2 * matched.saturating_sub(1)))
            .copied()
            .collect()
    }
}
