//! The device's memory as the scheduler sees it: pools of blocks and slots, and the prefix cache.
//!
//! The cache owns nothing. Its [`PrefixTree`] only lists blocks and slots by the tokens that they
//! stand for, and any that no sequence holds may be evicted. A sequence finds a [`Hit`], holds it
//! and more in an [`Allocation`], and publishes what it computes.

mod allocation;
mod draft;
mod eviction;
mod load;
mod lookup;
mod offers;
mod pool;
mod publish;
mod tree;

use std::collections::HashMap;
use std::ops::Range;

pub use allocation::Allocation;
pub use eviction::Segment;
pub use load::Missing;
pub use lookup::Hit;
use offers::Tiers;
pub use pool::Pool;
use tree::PrefixTree;
pub use tree::{CacheNamespace, common_prefix};

use crate::{BLOCK_TOKENS, BlockId, PoolMap, SchedulerConfig, SchedulerStats, SlotId, TenantId};

#[derive(Debug)]
pub struct CacheManager {
    pools: Vec<KvPool>,
    slots: Option<Pool<SlotId>>,
    /// For each slot so far used, live or cached, how many accepted draft tokens its state lacks.
    unreplayed: Vec<usize>,
    tree: PrefixTree,
    reuse: Reuse,
    tiers: Option<Tiers>,
}

/// The positions at which a sequence can resume from the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reuse {
    Never,
    /// Every layer keeps all of its keys, so any whole block will do.
    AtBlocks,
    /// Recurrent state and sliding windows cannot be rewound, so resuming needs a snapshot.
    AtSnapshots,
}

#[derive(Debug)]
struct KvPool {
    blocks: Pool<BlockId>,
    window: Option<usize>,
    keeps_sink: bool,
    /// The most blocks in one sequence's table, including its attention sink.
    longest_table: usize,
}

/// What preempting some sequences would give back. A shared block comes free with its last holder.
#[derive(Debug, Default)]
pub struct ReleasedBlocks {
    holds: HashMap<(usize, BlockId), usize>,
    /// How many blocks of each pool come free.
    freed: Vec<usize>,
}

impl CacheManager {
    pub fn new(config: &SchedulerConfig) -> Self {
        let pools = config.pools.iter().map(|pool| KvPool {
            blocks: Pool::new(pool.blocks),
            window: pool.window,
            keeps_sink: pool.keeps_sink,
            longest_table: config.longest_table(pool),
        });
        let has_windows = config.pools.iter().any(|pool| pool.window.is_some());
        let reuse = match (config.prefix_cache, has_windows || config.state_slots.is_some()) {
            (false, _) => Reuse::Never,
            (true, false) => Reuse::AtBlocks,
            (true, true) => Reuse::AtSnapshots,
        };
        let (slots, tree) =
            (config.state_slots.map(Pool::new), PrefixTree::new(config.pools.len()));
        Self { pools: pools.collect(), slots, unreplayed: Vec::new(), tree, reuse, tiers: None }
    }

    /// Sets the tenant's share of the pools, by which cached entries are evicted.
    pub fn set_weight(&mut self, tenant: TenantId, weight: f64) {
        self.pools.iter_mut().for_each(|pool| pool.blocks.set_weight(tenant, weight));
        self.slots.iter_mut().for_each(|slots| slots.set_weight(tenant, weight));
        self.tiers.iter().for_each(|tiers| tiers.index.set_weight(tenant, weight));
    }

    pub fn uses_snapshots(&self) -> bool {
        self.reuse == Reuse::AtSnapshots
    }

    /// How much of a shared prefix of this length could be reused.
    pub fn reusable(&self, shared: usize) -> usize {
        match self.reuse {
            Reuse::Never => 0,
            Reuse::AtBlocks => shared - shared % BLOCK_TOKENS,
            Reuse::AtSnapshots => shared,
        }
    }

    /// Whether each pool can give what is needed of it, and one more block to each of `growing`
    /// sequences whose table may yet get longer.
    pub fn has_room(&self, needs: &[usize], growing: usize) -> bool {
        self.has_room_after(&ReleasedBlocks::default(), needs, growing)
    }

    /// Whether there would be such room once `released` had been given back.
    pub fn has_room_after(
        &self,
        released: &ReleasedBlocks,
        needs: &[usize],
        growing: usize,
    ) -> bool {
        self.pools.iter().zip(needs).enumerate().all(|(index, (pool, need))| {
            let freed = released.freed.get(index).copied().unwrap_or(0);
            let longest = pool.longest_table.saturating_mul(growing);
            let spare = growing.min(longest.saturating_sub(pool.blocks.active() - freed));
            need + spare <= pool.blocks.available() + freed
        })
    }

    /// Drops all that is cached for a namespace, whose allocations must have stopped publishing.
    pub fn forget(&mut self, namespace: CacheNamespace) {
        for node in self.tree.pin_all(namespace) {
            for (pool, block) in self.pools.iter_mut().zip(self.tree.blocks_mut(node)) {
                if let Some(block) = block.take() {
                    pool.blocks.unlist(block, node);
                }
            }
            if let Some(slot) = self.tree[node].snapshot.take() {
                self.slots().unlist(slot, node);
            }
            self.tree.unpin(node);
        }
        assert!(self.tree.root(namespace).is_none(), "an allocation is still publishing");
        if let Some(tiers) = &self.tiers {
            let [first, last] = tiers.root_key(namespace).whole_namespace();
            tiers.index.forget(&first, &last);
        }
    }

    /// Fills in the counts of blocks and slots.
    pub fn count(&self, stats: &mut SchedulerStats) {
        for pool in &self.pools {
            stats.active_blocks += pool.blocks.active();
            stats.cached_blocks += pool.blocks.cached();
            stats.free_blocks += pool.blocks.free();
        }
        if let Some(slots) = &self.slots {
            stats.active_slots = slots.active();
            stats.cached_slots = slots.cached();
            stats.free_slots = slots.free();
        }
    }

    pub fn map(&self, most_cells: usize) -> PoolMap {
        let cells_a_pool = most_cells / self.pools.len().max(1);
        PoolMap {
            blocks: self.pools.iter().flat_map(|pool| pool.blocks.map(cells_a_pool)).collect(),
            slots: self.slots.iter().flat_map(|slots| slots.map(most_cells)).collect(),
        }
    }

    /// The largest fraction of any pool that a sequence of this length takes.
    pub fn part_taken_by(&self, tokens: usize) -> f64 {
        let part = |pool: &KvPool| {
            let blocks = tokens.div_ceil(BLOCK_TOKENS).min(pool.longest_table);
            blocks as f64 / pool.blocks.capacity() as f64
        };
        self.pools.iter().map(part).fold(0.0, f64::max)
    }

    /// Takes a block, evicting one if none is free. The caller has made sure that there is room.
    fn take_block(&mut self, pool: usize, tenant: TenantId) -> BlockId {
        let block = self.pools[pool].blocks.take(tenant, |node| {
            self.tree.blocks_mut(node)[pool] = None;
            self.tree.prune(node);
        });
        block.expect("the pool has room")
    }

    /// Takes a slot, evicting a snapshot if none is free.
    fn take_slot(&mut self, tenant: TenantId) -> Option<SlotId> {
        self.slots.as_mut()?.take(tenant, |node| {
            self.tree[node].snapshot = None;
            self.tree.prune(node);
        })
    }

    fn slots(&mut self) -> &mut Pool<SlotId> {
        self.slots.as_mut().expect("the model has recurrent layers")
    }
}

impl KvPool {
    /// The index of the block with the first key that a query at `position` sees.
    fn first_visible(&self, position: usize) -> usize {
        self.window.map_or(0, |window| position.saturating_sub(window - 1) / BLOCK_TOKENS)
    }

    /// Whether a table that begins at this index keeps the first block as an attention sink.
    fn has_sink_block(&self, first: usize) -> bool {
        self.keeps_sink && first > 0
    }

    /// The indices of the blocks to hold in order to compute `positions`. In a windowed pool they
    /// last for a step at least, and then each that leaves the window makes room for the next.
    fn table_for(&self, positions: &Range<usize>) -> Range<usize> {
        let first = self.first_visible(positions.start);
        let most = self.longest_table - usize::from(self.has_sink_block(first));
        first..positions.end.div_ceil(BLOCK_TOKENS).min(first.saturating_add(most))
    }
}
