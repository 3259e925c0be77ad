//! Speculative decoding: draft tokens make a sequence's decode row longer.

use std::collections::HashMap;

use super::Scheduler;
use crate::cache::CacheManager;
use crate::sequence::{Demand, Sequence};
use crate::{Outcome, Row, SeqId, TokenId};

/// What the next step is likely to hold, so that the proposer can size its drafts.
#[derive(Debug, Default)]
pub struct StepForecast {
    /// The sequences that are decoding, oldest first.
    pub decoding: Vec<Decoding>,
    /// The tokens that all running sequences want computed.
    pub tokens: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Decoding {
    pub seq: SeqId,
    /// The most tokens that the sequence may still sample. At least one.
    pub tokens_left: usize,
    pub has_media: bool,
}

impl Scheduler {
    pub fn forecast(&self) -> StepForecast {
        let mut forecast = StepForecast::default();
        for sequence in self.running.values().filter(|sequence| !self.sits_out(sequence)) {
            match sequence.demand() {
                Demand::Decode => {
                    forecast.decoding.push(Decoding {
                        seq: sequence.id,
                        tokens_left: sequence.data.tokens_left(),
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

    /// Offers the next plan draft tokens that follow the newest committed token of `seq`. The plan
    /// takes as many as there is room for, which may be none.
    pub fn propose(&mut self, seq: SeqId, draft: Vec<TokenId>) {
        self.plans.drafts.insert(seq, draft);
    }
}

/// Adds draft tokens to the rows, within what they leave of `budget`. Returns how many it added.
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
    let spare = budget.saturating_sub(rows.iter().map(|row| row.input.token_count()).sum());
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
    let accepted =
        outcomes.iter().enumerate().take_while(|&(at, &it)| it.accepts_draft(row, at)).count();
    let count = usize::from(row.samples) + accepted;
    outcomes.split_off(..count).expect("each sampled token has an outcome")
}
