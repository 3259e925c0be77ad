//! The memory that a draft borrows for one step.

use std::ops::Range;

use super::{Allocation, CacheManager};
use crate::{BLOCK_TOKENS, SlotId};

impl Allocation {
    /// Takes blocks for as much of `row` as there is room for, and returns where that ends.
    pub fn stretch(&mut self, cache: &mut CacheManager, row: &Range<usize>) -> usize {
        self.grow(cache, row);
        let ends = self.tables.iter().map(|it| (it.first + it.blocks.len()) * BLOCK_TOKENS);
        ends.fold(row.end, usize::min)
    }

    /// Keeps the first `accepted` tokens of the newest row's draft, which end where `ahead` starts.
    /// The keys of rejected tokens stay behind, past the sequence's end, where nothing reads them.
    pub fn keep_accepted(
        &mut self,
        cache: &mut CacheManager,
        accepted: usize,
        ahead: &Range<usize>,
    ) {
        for (table, pool) in self.tables.iter_mut().zip(&mut cache.pools) {
            let kept = table.blocks.len().min(ahead.end.div_ceil(BLOCK_TOKENS) - table.first);
            table.blocks.drain(kept..).rev().for_each(|block| pool.blocks.release(block));
        }
        if let Some(slot) = self.slot {
            *cache.unreplayed(slot) = accepted;
        }
        self.settle(cache, ahead);
    }
}

impl CacheManager {
    pub(super) fn unreplayed(&mut self, slot: SlotId) -> &mut usize {
        self.unreplayed.resize(self.unreplayed.len().max(slot.0 as usize + 1), 0);
        &mut self.unreplayed[slot.0 as usize]
    }
}
