//! One sequence's tokens and blocks, and how far the plans have got through them.

use crate::blocks::BlockPool;
use crate::{
    BLOCK_TOKENS, BlockId, End, Input, Outcome, Progress, Row, SeqId, Submission, TenantId, TokenId,
};

#[derive(Debug)]
pub struct Sequence {
    pub id: SeqId,
    pub tenant: TenantId,
    pub arrival: Arrival,
    /// The step of its latest row or admission. When not all fit in a step, the earliest go first.
    pub last_turn: u64,
    /// The prompt, then the committed part of the reply.
    tokens: Vec<TokenId>,
    prompt_len: usize,
    /// The length at which it ends.
    max_len: usize,
    /// Tokens that uncommitted plans are drawing. They follow `tokens`, with values yet unknown.
    drawing: usize,
    /// Positions that are in the slab once every plan so far has run.
    planned: usize,
    blocks: Vec<BlockId>,
    was_admitted: bool,
}

/// A place in the order of submission. The lower, the older.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Arrival(pub u64);

/// What a running sequence wants from the next step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    /// The newest token of the reply is the only one left to compute.
    Decode,
    /// This many tokens are left of the prompt, or of what a preemption lost.
    Prefill(usize),
    /// Its last row is already planned.
    Nothing,
}

impl Sequence {
    pub fn new(submission: Submission, arrival: Arrival, max_sequence_tokens: usize) -> Self {
        let Submission { seq, tenant, prompt, max_tokens } = submission;
        Self {
            id: seq,
            tenant,
            arrival,
            last_turn: 0,
            prompt_len: prompt.len(),
            max_len: prompt.len().saturating_add(max_tokens).min(max_sequence_tokens),
            tokens: prompt,
            drawing: 0,
            planned: 0,
            blocks: Vec::new(),
            was_admitted: false,
        }
    }

    /// The length once every plan so far is committed, if none of them stops the sequence.
    fn len(&self) -> usize {
        self.tokens.len() + self.drawing
    }

    fn is_drawing_last_token(&self) -> bool {
        self.drawing > 0 && self.len() == self.max_len
    }

    pub fn demand(&self) -> Demand {
        if self.is_drawing_last_token() || self.planned == self.len() {
            Demand::Nothing
        } else if self.planned >= self.prompt_len && self.planned + 1 == self.len() {
            Demand::Decode
        } else {
            Demand::Prefill(self.tokens.len() - self.planned)
        }
    }

    /// How many more blocks it needs to compute all of its tokens.
    pub fn missing_blocks(&self) -> usize {
        // The last token of a reply is never fed back, so it needs no place in the slab.
        let positions = self.len() - usize::from(self.is_drawing_last_token());
        positions.div_ceil(BLOCK_TOKENS) - self.blocks.len()
    }

    pub fn take_missing_blocks(&mut self, pool: &mut BlockPool) {
        pool.allocate(self.missing_blocks(), &mut self.blocks);
    }

    /// Gives up its blocks, and so all that was computed. Its tokens stay, even one in flight.
    pub fn release_blocks(&mut self, pool: &mut BlockPool) {
        pool.release(&mut self.blocks);
        self.planned = 0;
    }

    /// Returns the prompt tokens to charge for: none when it resumes after a preemption.
    pub fn mark_admitted(&mut self, step: u64) -> usize {
        self.last_turn = step;
        if std::mem::replace(&mut self.was_admitted, true) { 0 } else { self.prompt_len }
    }

    /// Plans the next `count` tokens of its demand.
    pub fn next_row(&mut self, count: usize, step: u64) -> Row {
        let (start, end) = (self.planned, self.planned + count);
        let input = if start == self.tokens.len() {
            Input::LastSampled
        } else {
            Input::Tokens(self.tokens[start..end].to_vec())
        };
        let samples = end == self.len() && end < self.max_len;
        self.planned = end;
        self.drawing += usize::from(samples);
        self.last_turn = step;
        let blocks = self.blocks[..end.div_ceil(BLOCK_TOKENS)].to_vec();
        Row { seq: self.id, start, input, blocks, samples }
    }

    /// Takes in what came of one of its rows. Only a row that samples has an outcome.
    pub fn record(&mut self, row: &Row, outcome: Option<Outcome>) -> Option<Progress> {
        self.drawing -= usize::from(row.samples);
        let (token, end) = match outcome {
            Some(Outcome::Token(token)) => {
                self.tokens.push(token);
                (Some(token), (self.tokens.len() == self.max_len).then_some(End::Length))
            }
            Some(Outcome::Stop(token)) => (Some(token), Some(End::Stop)),
            Some(Outcome::Failed) => (None, Some(End::Failed)),
            // The end of a prompt that leaves no room for a reply.
            None if row.start + row.input.token_count() == self.max_len => {
                (None, Some(End::Length))
            }
            None => return None,
        };
        Some(Progress { seq: self.id, token, end })
    }
}
