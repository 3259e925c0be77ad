//! The blocks and the slot that one running sequence holds.

use std::ops::Range;

use super::tree::NodeId;
use super::{Family, Hit, Memory, Worth};
use crate::{BLOCK_TOKENS, BlockCopy, BlockId, BlockTable, SlotId, StateMove};

/// The default holds nothing. `ahead` always names the positions that are yet to be planned.
#[derive(Debug, Default)]
pub struct Lease {
    /// One for each pool.
    pub(super) tables: Vec<BlockTable>,
    /// The state at the start of `ahead`. It may be a checkpoint that others hold too.
    pub(super) slot: Option<SlotId>,
    /// The root, then a node for each whole block so far, the last of them pinned. Empty if the
    /// sequence publishes nothing.
    pub(super) path: Vec<NodeId>,
    /// Due with its first row. Their sources are held until that row is settled.
    pub(super) copies: Vec<BlockCopy>,
    /// The checkpoint that its newest row reads, held until that row is settled.
    source_slot: Option<SlotId>,
}

impl Lease {
    /// There must be room for [`Memory::needs`], and fewer leases than slots.
    pub fn new(memory: &mut Memory, family: Family, hit: &Hit, end: usize) -> Self {
        let mut lease = Self::default();
        // First, because all that follows may evict.
        lease.hold_hit(memory, hit);
        lease.start_publishing(memory, family, hit);

        if memory.slots.is_some() && lease.slot.is_none() {
            lease.slot = Some(memory.take_slot().expect("there is a slot for each seat"));
        }
        let whole_blocks = hit.tokens / BLOCK_TOKENS;
        lease.grow(memory, &(hit.tokens..end));
        if hit.nodes.len() > whole_blocks {
            lease.copy_block(memory, whole_blocks);
        }
        lease
    }

    fn hold_hit(&mut self, memory: &mut Memory, hit: &Hit) {
        for pool in 0..memory.pools.len() {
            let first = memory.pools[pool].first_visible(hit.tokens);
            let blocks: Vec<_> = memory.listed(pool, &hit.nodes[first..]).collect();
            let anchor = memory.listed(pool, memory.anchor_of(pool, first, &hit.nodes)).next();
            for &block in blocks.iter().chain(&anchor) {
                memory.pools[pool].blocks.hold(block);
                memory.pools[pool].touch(block, Worth::Proven);
            }
            self.tables.push(BlockTable { first, blocks, anchor });
        }
        self.slot = hit.nodes.last().and_then(|&node| memory.tree[node].checkpoint);
        if let Some(slot) = self.slot {
            memory.slots().hold(slot);
            memory.slots().touch(slot, Worth::Proven);
        }
    }

    /// Trades a partly filled block of the cache for one that it may write.
    fn copy_block(&mut self, memory: &mut Memory, index: usize) {
        for (pool, table) in self.tables.iter_mut().enumerate() {
            let from = *table.at(index);
            // If there is no other block, this evicts `from` itself, which needs no copy.
            memory.pools[pool].blocks.release(from);
            let to = memory.take_block(pool);
            if to != from {
                memory.pools[pool].blocks.hold(from);
                self.copies.push(BlockCopy { pool, from, to });
                *table.at(index) = to;
            }
        }
    }

    pub fn is_outgrown(&self, memory: &Memory, ahead: &Range<usize>) -> bool {
        (0..self.tables.len()).any(|pool| self.missing(memory, pool, ahead) > 0)
    }

    /// Takes as many of its missing blocks as there is room for.
    pub fn grow(&mut self, memory: &mut Memory, ahead: &Range<usize>) {
        (0..self.tables.len()).for_each(|pool| self.grow_table(memory, pool, ahead));
    }

    fn grow_table(&mut self, memory: &mut Memory, pool: usize, ahead: &Range<usize>) {
        let count = self.missing(memory, pool, ahead).min(memory.pools[pool].blocks.available());
        self.tables[pool].blocks.extend((0..count).map(|_| memory.take_block(pool)));
    }

    fn missing(&self, memory: &Memory, pool: usize, ahead: &Range<usize>) -> usize {
        memory.pools[pool].table_for(ahead).len().saturating_sub(self.tables[pool].blocks.len())
    }

    /// Chooses the slot that its next row writes. Fails if it shares a checkpoint and the rows
    /// before it in this plan have taken every other slot; their own sources come free after it.
    pub fn claim_slot(&mut self, memory: &mut Memory) -> bool {
        let Some(from) = self.slot else { return true };
        // A private slot comes straight back, and so does a checkpoint if it is the next to go.
        memory.slots().release(from);
        let to = memory.take_slot();
        if to != Some(from) {
            memory.slots().hold(from);
            self.source_slot = to.and(Some(from));
            self.slot = to.or(Some(from));
        }
        to.is_some()
    }

    /// For the row at `start` that has just claimed its slot.
    pub fn state_move(&self, memory: &mut Memory, start: usize) -> Option<StateMove> {
        let to = self.slot?;
        let from = (start > 0).then(|| self.source_slot.unwrap_or(to));
        let replayed = from.map_or(0, |from| *memory.unreplayed(from));
        *memory.unreplayed(to) = 0;
        Some(StateMove { from, to, replayed })
    }

    /// Overwrites `tables`, whose buffers are reused.
    pub fn copy_tables(&self, end: usize, tables: &mut Vec<BlockTable>) {
        tables.resize_with(self.tables.len(), BlockTable::default);
        for (copy, BlockTable { first, blocks, anchor }) in tables.iter_mut().zip(&self.tables) {
            (copy.first, copy.anchor) = (*first, *anchor);
            blocks[..end.div_ceil(BLOCK_TOKENS) - first].clone_into(&mut copy.blocks);
        }
    }

    pub fn copies(&self) -> &[BlockCopy] {
        &self.copies
    }

    /// Lets go of what only its newest row needed. Until the whole plan is cut that must wait, or
    /// another row of the plan might be given the same to write.
    pub fn settle(&mut self, memory: &mut Memory, ahead: &Range<usize>) {
        self.release_sources(memory);
        for pool in 0..self.tables.len() {
            let (table, kv) = (&mut self.tables[pool], &mut memory.pools[pool]);
            let left_window = kv.first_visible(ahead.start) - table.first;
            if left_window > 0 {
                let mut left = table.blocks.drain(..left_window);
                if kv.anchored && table.first == 0 {
                    table.anchor = left.next();
                }
                left.for_each(|block| kv.blocks.release(block));
                table.first += left_window;
                // At once, before a newcomer is admitted to room that is not really spare.
                self.grow_table(memory, pool, ahead);
            }
        }
    }

    pub fn release(mut self, memory: &mut Memory) {
        self.release_sources(memory);
        for (table, pool) in self.tables.iter().zip(&mut memory.pools) {
            // In reverse: leaves are then evicted first, and free blocks reused in ascending order.
            let held = table.anchor.iter().chain(&table.blocks);
            held.rev().for_each(|&block| pool.blocks.release(block));
        }
        if let Some(slot) = self.slot {
            memory.slots().release(slot);
        }
        self.stop_publishing(memory);
    }

    fn release_sources(&mut self, memory: &mut Memory) {
        for copy in self.copies.drain(..) {
            memory.pools[copy.pool].blocks.release(copy.from);
        }
        if let Some(slot) = self.source_slot.take() {
            memory.slots().release(slot);
        }
    }
}

impl BlockTable {
    /// The sequence's block number `index`.
    pub(super) fn at(&mut self, index: usize) -> &mut BlockId {
        match &mut self.anchor {
            Some(anchor) if index == 0 => anchor,
            _ => &mut self.blocks[index - self.first],
        }
    }
}
