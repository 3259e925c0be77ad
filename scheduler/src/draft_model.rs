//! Plans the steps of a draft model, which has pools of its own.
//!
//! The draft model sees a sequence only when it is to draft for it, so it costs a busy server
//! nothing. It keeps every key, even where the target model has a window, and caches nothing.

use std::collections::BTreeMap;

use crate::cache::{Pool, common_prefix};
use crate::{
    BLOCK_TOKENS, BlockId, BlockTable, Input, Plan, Row, SeqId, SlotId, StateMove, TenantId,
    TokenId,
};

#[derive(Debug)]
pub struct DraftScheduler {
    max_batch_tokens: usize,
    /// How many KV pools the draft model has. A sequence has the same blocks in each.
    kv_pools: usize,
    blocks: Pool<BlockId>,
    /// The state slots. There are none unless the draft model is recurrent.
    slots: Pool<SlotId>,
    sequences: BTreeMap<SeqId, DraftSequence>,
}

/// Asks for a draft of `length` tokens after a sequence's `history`.
#[derive(Clone, Copy, Debug)]
pub struct DraftRequest<'a> {
    pub seq: SeqId,
    pub history: &'a [TokenId],
    pub length: usize,
}

#[derive(Debug, Default)]
struct DraftSequence {
    blocks: Vec<BlockId>,
    /// The slots for the state after the history, and for the state after the draft tokens.
    slots: Option<[SlotId; 2]>,
    /// How much of the history is computed.
    computed: usize,
    /// The draft tokens that were computed after that.
    drafted: Vec<TokenId>,
}

impl DraftScheduler {
    pub const SLOTS_PER_SEQUENCE: usize = 2;

    pub fn new(kv_pools: usize, blocks: usize, slots: usize, max_batch_tokens: usize) -> Self {
        let (blocks, slots) = (Pool::new(blocks), Pool::new(slots));
        Self { max_batch_tokens, kv_pools, blocks, slots, sequences: BTreeMap::new() }
    }

    /// Whether a sequence of this length fits the pools alone.
    pub fn can_hold(&self, tokens: usize) -> bool {
        self.blocks_for(tokens) <= self.blocks.capacity()
    }

    /// How many of a sequence's tokens the draft model has computed, draft tokens included.
    pub fn computed_tokens(&self, seq: SeqId) -> usize {
        self.sequences.get(&seq).map_or(0, DraftSequence::len)
    }

    /// How many blocks and slots are in use.
    pub fn active(&self) -> usize {
        self.blocks.active() + self.slots.active()
    }

    /// Frees the memory of every sequence for which `keep` is false.
    pub fn retain(&mut self, mut keep: impl FnMut(SeqId) -> bool) {
        for (_, sequence) in self.sequences.extract_if(.., |&seq, _| !keep(seq)) {
            sequence.blocks.into_iter().rev().for_each(|block| self.blocks.release(block));
            sequence.slots.into_iter().flatten().for_each(|slot| self.slots.release(slot));
        }
    }

    /// Plans what each sequence has gained since its last draft. A row samples only if it catches
    /// up within the token budget, and a sequence for which there is no room gets no row.
    pub fn plan_catch_up(&mut self, requests: &[DraftRequest]) -> Plan {
        let (mut rows, mut budget) = (Vec::new(), self.max_batch_tokens);
        for &DraftRequest { seq, history, length } in requests {
            let sequence = self.sequences.entry(seq).or_default();
            sequence.keep_accepted(history);
            let unseen = &history[sequence.computed..];
            let chunk = &unseen[..unseen.len().min(budget)];
            if chunk.is_empty() {
                continue;
            }
            let end = history.len() + length - 1;
            if !self.allocate(seq, end) {
                self.retain(|other| requests.iter().any(|request| request.seq == other));
            }
            if self.allocate(seq, end) {
                let row = self.row(seq, chunk, |sequence| sequence.computed += chunk.len());
                rows.push(Row { samples: chunk.len() == unseen.len(), ..row });
                budget -= chunk.len();
            }
        }
        Plan { copies: Vec::new(), rows }
    }

    /// Plans a step that feeds each sequence the draft token that it has just sampled.
    pub fn plan_decode(&mut self, tokens: &[(SeqId, TokenId)]) -> Plan {
        let row = |&(seq, token)| self.row(seq, &[token], |sequence| sequence.drafted.push(token));
        Plan { copies: Vec::new(), rows: tokens.iter().map(row).collect() }
    }

    fn blocks_for(&self, tokens: usize) -> usize {
        if self.kv_pools > 0 { tokens.div_ceil(BLOCK_TOKENS) } else { 0 }
    }

    /// Takes all that the sequence lacks to reach position `end`, or nothing.
    fn allocate(&mut self, seq: SeqId, end: usize) -> bool {
        let blocks = self.blocks_for(end);
        let sequence = self.sequences.get_mut(&seq).expect("the sequence is known");
        let missing = blocks.saturating_sub(sequence.blocks.len());
        let needs_slots = self.slots.capacity() > 0 && sequence.slots.is_none();
        let lacks_slots = needs_slots && self.slots.available() < Self::SLOTS_PER_SEQUENCE;
        if missing > self.blocks.available() || lacks_slots {
            return false;
        }
        sequence.blocks.extend(
            (0..missing)
                .map(|_| self.blocks.take(TenantId::default(), drop).expect("there is room")),
        );
        if needs_slots {
            sequence.slots = Some(
                [(); _]
                    .map(|()| self.slots.take(TenantId::default(), drop).expect("there is room")),
            );
        }
        true
    }

    /// Builds a row. `advance` adds its tokens to the sequence, as history or as draft tokens.
    fn row(
        &mut self,
        seq: SeqId,
        tokens: &[TokenId],
        advance: impl FnOnce(&mut DraftSequence),
    ) -> Row {
        let sequence = self.sequences.get_mut(&seq).expect("the sequence is known");
        let start = sequence.len();
        let from = sequence.slot().filter(|_| start > 0);
        advance(sequence);
        let blocks = sequence.blocks.iter().copied().take(sequence.len().div_ceil(BLOCK_TOKENS));
        let table = BlockTable { first: 0, blocks: blocks.collect(), sink_block: None };
        Row {
            seq,
            start,
            input: Input::Tokens(tokens.to_vec()),
            samples: true,
            pooling: None,
            tables: vec![table; self.kv_pools],
            state: sequence.slot().map(|to| StateMove { from, to, replayed: 0 }),
            media: Default::default(),
            variant: Default::default(),
        }
    }
}

impl DraftSequence {
    fn len(&self) -> usize {
        self.computed + self.drafted.len()
    }

    /// The slot that holds the state after all that is computed.
    fn slot(&self) -> Option<SlotId> {
        Some(self.slots?[usize::from(!self.drafted.is_empty())])
    }

    /// Keeps the keys of the draft tokens that `history` confirms. A recurrent state cannot be cut
    /// back, so a recurrent model computes those tokens again.
    fn keep_accepted(&mut self, history: &[TokenId]) {
        if self.slots.is_none() {
            // The newest token must be computed for its logits.
            let known = history[..history.len() - 1].get(self.computed..).unwrap_or_default();
            self.computed += common_prefix(&self.drafted, known);
        }
        self.drafted.clear();
    }
}
