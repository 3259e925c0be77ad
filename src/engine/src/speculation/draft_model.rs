//! A smaller model that guesses. It has pools of its own and sees a sequence only when it is to
//! draft for it, so it costs a busy server nothing.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use slabserve_scheduler::{
    BLOCK_TOKENS, BlockId, BlockTable, Input, Plan, Row, SeqId, SlotId, StateMove, TokenId,
};

use super::common_length;
use crate::engine::pools::PoolSizes;
use crate::engine::runner::{Runner, sampling_rows};
use crate::engine::sequence::Sequence;

pub struct DraftModel {
    runner: Runner,
    step_tokens: usize,
    cost: f32,
    seats: usize,
    /// Free or not.
    blocks: usize,
    leases: HashMap<SeqId, Lease>,
    free_blocks: Vec<BlockId>,
    /// Each stands for two slots: see [`DraftModel::row`].
    free_seats: Vec<u32>,
}

#[derive(Default)]
struct Lease {
    /// The same in every pool, whatever its window.
    blocks: Vec<BlockId>,
    seat: Option<u32>,
    /// How much of the history is computed, and the guesses that were computed after it.
    computed: usize,
    guesses: Vec<TokenId>,
}

impl DraftModel {
    pub(super) fn new(runner: Runner, step_tokens: usize, cost: f32, seats: usize) -> Result<Self> {
        let (blocks, leases, free_blocks, free_seats) = Default::default();
        let mut model =
            Self { runner, step_tokens, cost, seats, blocks, leases, free_blocks, free_seats };
        model.allocate(1)?;
        Ok(model)
    }

    fn vocabulary(&self) -> usize {
        self.runner.model().vocabulary_size()
    }

    pub fn allocate(&mut self, blocks: usize) -> Result<()> {
        let blocks = if self.runner.pools().count() > 0 { blocks } else { 0 };
        self.blocks = blocks;
        self.free_blocks = (0..blocks as u32).rev().map(BlockId).collect();
        self.free_seats = (0..self.seats as u32).rev().collect();
        self.runner.allocate(PoolSizes { blocks, slots: 2 * self.seats })
    }

    /// Of one of its steps, as a share of one of the model's.
    pub(super) fn cost(&self) -> f32 {
        self.cost
    }

    /// It keeps every key, so a sequence whose own KV has a window or a bound can outgrow it.
    pub(super) fn can_hold(&self, tokens: usize) -> bool {
        self.blocks_for(tokens) <= self.blocks
    }

    fn blocks_for(&self, tokens: usize) -> usize {
        if self.runner.pools().count() > 0 { tokens.div_ceil(BLOCK_TOKENS) } else { 0 }
    }

    /// The cost of computing what it has not seen of `history`, in tokens of the model.
    pub(super) fn catching_up(&self, seq: SeqId, history: &[TokenId]) -> f32 {
        let seen = self.leases.get(&seq).map_or(0, |lease| lease.computed + lease.guesses.len());
        history.len().saturating_sub(seen) as f32 * self.cost
    }

    /// Drafts of up to these lengths, of tokens under `vocabulary`. A sequence gets none while it
    /// is catching up, a step's budget at a time, or if there is no room for it.
    pub(super) fn draft(
        &mut self,
        lengths: &[(SeqId, usize)],
        sequences: &mut HashMap<SeqId, Sequence>,
        vocabulary: usize,
    ) -> Result<HashMap<SeqId, Vec<TokenId>>> {
        self.release(|seq| !sequences.contains_key(&seq));
        let mut drafts = HashMap::<_, Vec<_>>::new();
        let mut rows = self.first_rows(lengths, sequences);
        while !rows.is_empty() {
            let launched = self.runner.launch(Plan { copies: Vec::new(), rows }, None)?;
            // With the draw's own rules and randomness, the guess is most often what is drawn.
            let step = self.runner.sample(launched, |row| {
                let sequence = sequences.get_mut(&row.seq).expect("a live sequence");
                let mut draw = sequence.draw_after(drafts.entry(row.seq).or_default());
                draw.edits.retain(|edit| (edit.token as usize) < self.vocabulary());
                draw.rules.alternatives = 0;
                draw
            })?;
            let (plan, results) = self.runner.read(step)?;
            rows = Vec::new();
            for (row, drawn) in sampling_rows(&plan).zip(results) {
                let drawn =
                    drawn.filter(|it| it.surprise.is_some() && (it.token as usize) < vocabulary);
                let Some(guess) = drawn.map(|drawn| drawn.token) else { continue };
                let draft = drafts.entry(row.seq).or_default();
                draft.push(guess);
                if !lengths.contains(&(row.seq, draft.len())) {
                    rows.push(self.row(row.seq, &[guess], Kind::Guess));
                }
            }
        }
        Ok(drafts)
    }

    /// They compute what each sequence has gained since it last drafted.
    fn first_rows(
        &mut self,
        lengths: &[(SeqId, usize)],
        sequences: &HashMap<SeqId, Sequence>,
    ) -> Vec<Row> {
        let (mut rows, mut budget) = (Vec::new(), self.step_tokens);
        for &(seq, length) in lengths {
            let history = sequences[&seq].history();
            let unseen = self.take_back_guesses(seq, history);
            let count = unseen.len().min(budget);
            if count == 0 {
                continue;
            }
            let end = history.len() + length - 1;
            if !self.reserve(seq, end) {
                self.release(|other| lengths.iter().all(|&(wishing, _)| wishing != other));
            }
            if self.reserve(seq, end) {
                let kind = Kind::History { is_last: count == unseen.len() };
                rows.push(self.row(seq, &history[unseen][..count], kind));
                budget -= count;
            }
        }
        rows
    }

    /// Keeps the keys of guesses that were right, and returns what is left to compute. A state
    /// cannot be cut back, so a recurrent model computes even those again.
    fn take_back_guesses(&mut self, seq: SeqId, history: &[TokenId]) -> Range<usize> {
        let lease = self.leases.entry(seq).or_default();
        if lease.seat.is_none() {
            // The newest token must be computed for its logits.
            let known = history[..history.len() - 1].iter().skip(lease.computed);
            lease.computed += common_length(&lease.guesses, known);
        }
        lease.guesses.clear();
        lease.computed..history.len()
    }

    /// Takes all that the sequence lacks to reach position `end`, or nothing.
    fn reserve(&mut self, seq: SeqId, end: usize) -> bool {
        let blocks = self.blocks_for(end);
        let lease = self.leases.get_mut(&seq).expect("it has a lease");
        let missing = blocks.saturating_sub(lease.blocks.len());
        let lacks_seat = self.seats > 0 && lease.seat.is_none();
        if missing > self.free_blocks.len() || lacks_seat && self.free_seats.is_empty() {
            return false;
        }
        lease.blocks.extend(self.free_blocks.drain(self.free_blocks.len() - missing..).rev());
        lease.seat = lease.seat.or_else(|| self.free_seats.pop());
        true
    }

    fn release(&mut self, mut is_unwanted: impl FnMut(SeqId) -> bool) {
        for (_, lease) in self.leases.extract_if(|&seq, _| is_unwanted(seq)) {
            self.free_blocks.extend(lease.blocks.into_iter().rev());
            self.free_seats.extend(lease.seat);
        }
    }

    /// A seat's first slot has the state after the history, and its second that after the guesses.
    fn row(&mut self, seq: SeqId, tokens: &[TokenId], kind: Kind) -> Row {
        // A token that it lacks may be read as any other: that can only make a guess worse.
        let vocabulary = self.vocabulary();
        let known = tokens.iter().map(|&id| if (id as usize) < vocabulary { id } else { 0 });
        let lease = self.leases.get_mut(&seq).expect("it has a lease");
        let start = lease.computed + lease.guesses.len();
        let slot =
            |lease: &Lease| Some(SlotId(2 * lease.seat? + u32::from(!lease.guesses.is_empty())));
        let from = slot(lease).filter(|_| start > 0);
        match kind {
            Kind::History { .. } => lease.computed += tokens.len(),
            Kind::Guess => lease.guesses.extend(tokens),
        }
        let blocks =
            lease.blocks.iter().copied().take((start + tokens.len()).div_ceil(BLOCK_TOKENS));
        Row {
            seq,
            start,
            input: Input::Tokens(known.collect()),
            samples: !matches!(kind, Kind::History { is_last: false }),
            tables: vec![
                BlockTable { first: 0, blocks: blocks.collect(), anchor: None };
                self.runner.pools().count()
            ],
            state: slot(lease).map(|to| StateMove { from, to, replayed: 0 }),
            media: Default::default(),
            variant: Default::default(),
        }
    }
}

/// What a row of the draft model computes.
#[derive(Clone, Copy)]
enum Kind {
    History { is_last: bool },
    Guess,
}
