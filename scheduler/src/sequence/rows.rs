//! A sequence's row from start to end: planned, lengthened by a draft, settled and recorded.

use super::Sequence;
use crate::cache::{CacheManager, Segment};
use crate::{BLOCK_TOKENS, BlockCopy, BlockTable, End, Input, Outcome, Progress, Row, TokenId};

/// For this many tokens after a pause, a sequence is not planned while its token is in flight.
const TOKENS_WITHOUT_OVERLAP: usize = 64;

/// A committed row's buffers, kept for the next row. Allocating them took a quarter of
/// planning time.
#[derive(Debug, Default)]
pub(super) struct Spare {
    input: Vec<TokenId>,
    tables: Vec<BlockTable>,
}

impl Sequence {
    /// Plans a row of the next `count` tokens, or returns `None` if it must wait a step for a slot.
    pub fn next_row(&mut self, cache: &mut CacheManager, count: usize, step: u64) -> Option<Row> {
        if !self.allocation.claim_slot(cache) {
            return None;
        }
        let (start, end) = (self.data.planned, self.data.planned + count);
        let input = if start == self.data.tokens.len() {
            Input::LastSampled
        } else {
            self.data.tokens[start..end].clone_into(&mut self.spare.input);
            Input::Tokens(std::mem::take(&mut self.spare.input))
        };
        let samples = end == self.data.len() && end < self.data.max_len;
        self.data.planned = end;
        self.data.in_flight_tokens += usize::from(samples);
        self.last_turn = step;
        let mut tables = std::mem::take(&mut self.spare.tables);
        self.allocation.copy_tables(end, &mut tables);
        let state = self.allocation.state_move(cache, start);
        Some(Row {
            seq: self.id,
            start,
            input,
            samples,
            pooling: self.pooling.filter(|_| end == self.data.final_len),
            tables,
            state,
            media: self.media.clone(),
            variant: self.namespace.variant,
        })
    }

    /// Lengthens the newest row, if that decodes a known token, by as much of `draft` as fits.
    pub fn add_draft(&mut self, cache: &mut CacheManager, row: &mut Row, draft: &[TokenId]) {
        let Input::Tokens(newest) = &mut row.input else { return };
        if !row.samples || newest.len() > 1 || row.start < self.data.prompt_len {
            return;
        }
        // One more token is sampled after the draft.
        let wanted = (self.data.planned + draft.len()).min(self.data.max_len - 1);
        let has_blocks = wanted <= self.data.planned.next_multiple_of(BLOCK_TOKENS);
        let end =
            if has_blocks { wanted } else { self.allocation.stretch(cache, &(row.start..wanted)) };
        if end > self.data.planned {
            newest.extend(&draft[..end - self.data.planned]);
            row.input = Input::Drafted(std::mem::take(newest));
        }
        if !has_blocks {
            self.allocation.copy_tables(end, &mut row.tables);
        }
    }

    /// The blocks to copy before the sequence's next row runs.
    pub fn copies(&self) -> &[BlockCopy] {
        self.allocation.copies()
    }

    /// Releases what only `row` needed and publishes what it computes. Call this after
    /// [`Self::next_row`], once the plan has all of its rows.
    pub fn settle(&mut self, row: &Row, cache: &mut CacheManager) {
        self.allocation.settle(cache, &self.data.ahead());
        self.publish(cache, self.snapshots.due_after(&(row.start..self.data.planned)));
    }

    pub fn publish(&mut self, cache: &mut CacheManager, snapshot: Option<Segment>) {
        // The last token that was fed may still be on the device, and then it cannot be
        // in a cache key.
        let fed = &self.data.tokens[..self.data.planned.min(self.data.tokens.len())];
        self.allocation.publish_blocks(cache, fed);
        if let Some(segment) = snapshot
            && fed.len() == self.data.planned
        {
            self.allocation.publish_snapshot(cache, fed, segment);
        }
    }

    /// Records the outcomes of one of the sequence's rows, and adds them to `report`.
    pub fn record(
        &mut self,
        cache: &mut CacheManager,
        row: Row,
        outcomes: &[Outcome],
        report: &mut Vec<Progress>,
    ) {
        self.data.in_flight_tokens -= usize::from(row.samples);
        if outcomes.is_empty() {
            report.extend(self.take_in(&row, None));
        }
        report.extend(outcomes.iter().filter_map(|&outcome| self.take_in(&row, Some(outcome))));
        if let Some(Outcome::Paused(_)) = outcomes.last() {
            self.is_paused = true;
            self.data.no_overlap_until = self.data.tokens.len() + TOKENS_WITHOUT_OVERLAP;
        }
        if !row.input.draft().is_empty() {
            let accepted = outcomes.len() - 1;
            self.data.planned += accepted;
            self.publish(cache, None);
            self.allocation.keep_accepted(cache, accepted, &self.data.ahead());
        }
        self.spare.tables = row.tables;
        if let Input::Tokens(input) | Input::Drafted(input) = row.input {
            self.spare.input = input;
        }
    }

    fn take_in(&mut self, row: &Row, outcome: Option<Outcome>) -> Option<Progress> {
        let (token, end) = match outcome {
            Some(Outcome::Token(token) | Outcome::Paused(token)) => (
                Some(token),
                (self.data.tokens.len() + 1 == self.data.final_len).then_some(End::Length),
            ),
            Some(Outcome::Stop(token)) => (Some(token), Some(End::Stop)),
            Some(Outcome::Failed) => (None, Some(End::Failed)),
            // This row ends a prompt that leaves no room for a reply.
            None if row.start + row.input.token_count() == self.data.max_len => {
                (None, Some(End::Length))
            }
            Some(Outcome::Discarded) | None => return None,
        };
        // A stop token is kept too, because a row that is already in flight has fed it to
        // the model.
        self.data.tokens.extend(token);
        let cached_tokens =
            self.queueing.prompt_charge.cached_tokens.expect("a sequence with a row has started");
        Some(Progress { seq: self.id, token, end, cached_tokens })
    }
}
