//! The memory that a draft borrows for one step.

use std::ops::Range;

use super::{Lease, Memory};
use crate::{BLOCK_TOKENS, SlotId};

impl Lease {
    /// Takes blocks for as much of `row` as there is room for, and returns where that ends.
    pub fn stretch(&mut self, memory: &mut Memory, row: &Range<usize>) -> usize {
        self.grow(memory, row);
        let ends = self.tables.iter().map(|it| (it.first + it.blocks.len()) * BLOCK_TOKENS);
        ends.fold(row.end, usize::min)
    }

    /// Keeps the first `accepted` tokens of its newest row's draft, which end where `ahead` starts.
    /// The keys of the others stay behind, past the sequence's end, where nobody reads.
    pub fn keep_accepted(&mut self, memory: &mut Memory, accepted: usize, ahead: &Range<usize>) {
        for (table, pool) in self.tables.iter_mut().zip(&mut memory.pools) {
            let kept = table.blocks.len().min(ahead.end.div_ceil(BLOCK_TOKENS) - table.first);
            table.blocks.drain(kept..).rev().for_each(|block| pool.blocks.release(block));
        }
        if let Some(slot) = self.slot {
            *memory.unreplayed(slot) = accepted;
        }
        self.settle(memory, ahead);
    }
}

impl Memory {
    pub(super) fn unreplayed(&mut self, slot: SlotId) -> &mut usize {
        self.unreplayed.resize(self.unreplayed.len().max(slot.0 as usize + 1), 0);
        &mut self.unreplayed[slot.0 as usize]
    }
}
