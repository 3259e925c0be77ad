//! The blocks and the slot that one running sequence holds.

use std::ops::Range;

use super::tree::NodeId;
use super::{CacheManager, CacheNamespace, Hit, ReleasedBlocks, Segment};
use crate::{BLOCK_TOKENS, BlockCopy, BlockTable, SlotId, StateMove, TenantId};

/// A sequence's blocks and slot. The default holds nothing. In the methods, `ahead` is always the
/// range of positions that are yet to be planned.
#[derive(Debug, Default)]
pub struct Allocation {
    pub(super) tenant: TenantId,
    /// The block table in each KV pool.
    pub(super) tables: Vec<BlockTable>,
    /// The slot with the state at the start of `ahead`. It may be a snapshot that others hold too.
    pub(super) slot: Option<SlotId>,
    /// The path in the prefix tree: the root, then a node for each whole block so far, the last of
    /// them pinned. Empty if the sequence publishes nothing.
    pub(super) path: Vec<NodeId>,
    /// The block copies due with the first row. Their sources are held until that row is settled.
    pub(super) copies: Vec<BlockCopy>,
    /// The snapshot that the newest row reads, held until that row is settled.
    source_slot: Option<SlotId>,
}

impl Allocation {
    /// Allocates from a cache hit up to position `end`. There must be room for
    /// [`CacheManager::needs`], and fewer allocations than slots.
    pub fn new(
        cache: &mut CacheManager,
        namespace: CacheNamespace,
        hit: &Hit,
        segment: Segment,
        end: usize,
    ) -> Self {
        let mut allocation = Self { tenant: namespace.tenant, ..Self::default() };
        // Hold the hit first, because everything after this may evict.
        match hit.missing {
            None => allocation.hold_hit(cache, hit, segment),
            Some(_) => allocation.hold_shared(cache, hit, segment),
        }
        allocation.start_publishing(cache, namespace, hit);

        if cache.slots.is_some() && allocation.slot.is_none() {
            allocation.slot = Some(
                cache
                    .take_slot(namespace.tenant)
                    .expect("there is a slot for each running sequence"),
            );
        }
        let whole_blocks = hit.tokens / BLOCK_TOKENS;
        allocation.grow(cache, &(hit.tokens..end));
        if hit.nodes.len() > whole_blocks {
            allocation.copy_block(cache, whole_blocks);
        }
        allocation
    }

    fn hold_hit(&mut self, cache: &mut CacheManager, hit: &Hit, segment: Segment) {
        for pool in 0..cache.pools.len() {
            let first = cache.pools[pool].first_visible(hit.tokens);
            let blocks: Vec<_> = cache.listed(pool, &hit.nodes[first..]).collect();
            let sink_block = cache.listed(pool, cache.sink_node(pool, first, &hit.nodes)).next();
            for &block in blocks.iter().chain(&sink_block) {
                cache.pools[pool].blocks.hold(block);
                cache.pools[pool].blocks.touch(block, segment);
            }
            self.tables.push(BlockTable { first, blocks, sink_block });
        }
        hit.nodes.last().into_iter().for_each(|&node| cache.offer(node));
        self.slot = hit.nodes.last().and_then(|&node| cache.tree[node].snapshot);
        if let Some(slot) = self.slot {
            cache.slots().hold(slot);
            cache.slots().touch(slot, segment);
        }
    }

    /// Copy-on-write: replaces a partly filled cached block with one that the sequence may write.
    fn copy_block(&mut self, cache: &mut CacheManager, index: usize) {
        for (pool, table) in self.tables.iter_mut().enumerate() {
            let from = *table.block_mut(index);
            // If there is no other block, this evicts `from` itself, which needs no copy.
            cache.pools[pool].blocks.release(from);
            let to = cache.take_block(pool, self.tenant);
            if to != from {
                cache.pools[pool].blocks.hold(from);
                self.copies.push(BlockCopy { pool, from, to });
                *table.block_mut(index) = to;
            }
        }
    }

    pub fn is_outgrown(&self, cache: &CacheManager, ahead: &Range<usize>) -> bool {
        (0..self.tables.len()).any(|pool| self.missing(cache, pool, ahead) > 0)
    }

    /// Takes as many of the missing blocks as there is room for.
    pub fn grow(&mut self, cache: &mut CacheManager, ahead: &Range<usize>) {
        (0..self.tables.len()).for_each(|pool| self.grow_table(cache, pool, ahead));
    }

    fn grow_table(&mut self, cache: &mut CacheManager, pool: usize, ahead: &Range<usize>) {
        let count = self.missing(cache, pool, ahead).min(cache.pools[pool].blocks.available());
        self.tables[pool].blocks.extend((0..count).map(|_| cache.take_block(pool, self.tenant)));
    }

    fn missing(&self, cache: &CacheManager, pool: usize, ahead: &Range<usize>) -> usize {
        cache.pools[pool].table_for(ahead).len().saturating_sub(self.tables[pool].blocks.len())
    }

    /// Chooses the slot that the next row writes. Fails if the sequence shares a snapshot
    /// and earlier rows of this plan took every other slot. Their source slots come free
    /// after the plan.
    pub fn claim_slot(&mut self, cache: &mut CacheManager) -> bool {
        let Some(from) = self.slot else { return true };
        // A private slot comes straight back, and so does a snapshot if it is the next to go.
        cache.slots().release(from);
        let to = cache.take_slot(self.tenant);
        if to != Some(from) {
            cache.slots().hold(from);
            self.source_slot = to.and(Some(from));
            self.slot = to.or(Some(from));
        }
        to.is_some()
    }

    /// The slots that the row at `start` reads and writes. Call [`Self::claim_slot`] first.
    pub fn state_move(&self, cache: &mut CacheManager, start: usize) -> Option<StateMove> {
        let to = self.slot?;
        let from = (start > 0).then(|| self.source_slot.unwrap_or(to));
        let replayed = from.map_or(0, |from| *cache.unreplayed(from));
        *cache.unreplayed(to) = 0;
        Some(StateMove { from, to, replayed })
    }

    /// Copies the block tables up to position `end` into `tables`, reusing its buffers.
    pub fn copy_tables(&self, end: usize, tables: &mut Vec<BlockTable>) {
        tables.resize_with(self.tables.len(), BlockTable::default);
        for (copy, BlockTable { first, blocks, sink_block }) in tables.iter_mut().zip(&self.tables)
        {
            (copy.first, copy.sink_block) = (*first, *sink_block);
            blocks[..end.div_ceil(BLOCK_TOKENS) - first].clone_into(&mut copy.blocks);
        }
    }

    pub fn copies(&self) -> &[BlockCopy] {
        &self.copies
    }

    /// Releases what only the newest row needed. This must wait until the plan is complete, or
    /// another of its rows might be given the same block or slot to write.
    pub fn settle(&mut self, cache: &mut CacheManager, ahead: &Range<usize>) {
        self.release_sources(cache);
        for pool in 0..self.tables.len() {
            let (table, kv) = (&mut self.tables[pool], &mut cache.pools[pool]);
            let left_window = kv.first_visible(ahead.start) - table.first;
            if left_window > 0 {
                let mut left = table.blocks.drain(..left_window);
                if kv.keeps_sink && table.first == 0 {
                    table.sink_block = left.next();
                }
                left.for_each(|block| kv.blocks.release(block));
                table.first += left_window;
                // Grow now, or a new sequence could be admitted to blocks that this one needs.
                self.grow_table(cache, pool, ahead);
            }
        }
    }

    /// Counts the blocks that [`Self::release`] would make available.
    pub fn count_released(&self, cache: &CacheManager, released: &mut ReleasedBlocks) {
        released.freed.resize(cache.pools.len(), 0);
        for (pool, table) in self.tables.iter().enumerate() {
            for &block in table.sink_block.iter().chain(&table.blocks) {
                let holds = released.holds.entry((pool, block)).or_default();
                *holds += 1;
                released.freed[pool] +=
                    usize::from(*holds == cache.pools[pool].blocks.holders(block));
            }
        }
    }

    pub fn release(mut self, cache: &mut CacheManager) {
        self.release_sources(cache);
        for (table, pool) in self.tables.iter().zip(&mut cache.pools) {
            // Release in reverse, so that leaves are evicted first and free blocks are reused in
            // ascending order.
            let held = table.sink_block.iter().chain(&table.blocks);
            held.rev().for_each(|&block| pool.blocks.release(block));
        }
        if let Some(slot) = self.slot {
            cache.slots().release(slot);
        }
        // The tiers too should evict a block before those that lead to it.
        self.path.iter().skip(1).rev().for_each(|&node| cache.offer(node));
        self.stop_publishing(cache);
    }

    fn release_sources(&mut self, cache: &mut CacheManager) {
        for copy in self.copies.drain(..) {
            cache.pools[copy.pool].blocks.release(copy.from);
        }
        if let Some(slot) = self.source_slot.take() {
            cache.slots().release(slot);
        }
    }
}
