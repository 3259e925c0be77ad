//! Drafts: guesses at a sequence's next tokens, which make its decode row longer.

use std::collections::HashMap;

use super::Scheduler;
use crate::cache::CacheManager;
use crate::sequence::{Demand, Sequence};
use crate::{Outcome, Row, SeqId, TokenId};

/// What the next step is likely to hold, for whoever makes drafts.
#[derive(Debug, Default)]
pub struct StepForecast {
    /// Oldest first.
    pub decoding: Vec<Decoding>,
    /// The tokens that all running sequences want computed.
    pub tokens: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Decoding {
    pub seq: SeqId,
    /// The most that it may yet draw. At least one.
    pub tokens_left: usize,
    pub has_media: bool,
}

impl Scheduler {
    pub fn forecast(&self) -> StepForecast {
        let mut forecast = StepForecast::default();
        for sequence in self.running.values() {
            match sequence.demand() {
                Demand::Decode => {
                    forecast.decoding.push(Decoding {
                        seq: sequence.id,
                        tokens_left: sequence.tokens_left(),
                        has_media: !sequence.media.spans.is_empty(),
                    });
                    forecast.tokens += 1;
                }
                Demand::Prefill { chunk, .. } => forecast.tokens += chunk,
                Demand::Nothing => {}
            }
        }
        forecast
    }

    /// Offers the next plan a guess at what follows the newest committed token of `seq`. The plan
    /// takes as much of it as there is room for, which may be nothing.
    pub fn propose(&mut self, seq: SeqId, draft: Vec<TokenId>) {
        self.drafts.insert(seq, draft);
    }
}

/// Gives drafts what the rows have left of `budget`, and returns how many tokens that was.
pub(super) fn lengthen<'a>(
    rows: &mut [Row],
    sequences: impl Iterator<Item = &'a mut Sequence>,
    drafts: &HashMap<SeqId, Vec<TokenId>>,
    cache: &mut CacheManager,
    budget: usize,
) -> usize {
    if drafts.is_empty() {
        return 0;
    }
    let spare = budget - rows.iter().map(|row| row.input.token_count()).sum::<usize>();
    let mut left = spare;
    for (row, sequence) in rows.iter_mut().zip(sequences) {
        if let Some(draft) = drafts.get(&row.seq) {
            sequence.add_draft(cache, row, &draft[..draft.len().min(left)]);
            left -= row.input.draft().len();
        }
    }
    spare - left
}

/// Takes the outcomes of `row` from the front of `outcomes`.
pub(super) fn take_outcomes<'a>(row: &Row, outcomes: &mut &'a [Outcome]) -> &'a [Outcome] {
    let accepted = outcomes.iter().enumerate().take_while(|&(at, &it)| row.accepts(at, it)).count();
    let count = usize::from(row.samples) + accepted;
    outcomes.split_off(..count).expect("each sampled token has an outcome")
}
