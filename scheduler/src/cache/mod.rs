//! The device's memory as the scheduler sees it: pools of blocks and slots, and the prefix cache.
//!
//! The cache owns nothing. Its [`Tree`] only lists blocks and slots by the tokens that they stand
//! for, and whoever needs one that nobody holds may take it. A sequence finds a [`Hit`], holds it
//! and more in a [`Lease`], and publishes what it computes.

mod draft;
mod lease;
mod lookup;
mod pool;
mod publish;
mod tree;

use std::ops::Range;

pub use lease::Lease;
pub use lookup::Hit;
use pool::Pool;
pub use pool::Worth;
use tree::Tree;
pub use tree::{Family, common_prefix};

use crate::{BLOCK_TOKENS, BlockId, Config, PoolMap, SlotId, Stats};

#[derive(Debug)]
pub struct Memory {
    pools: Vec<KvPool>,
    slots: Option<Pool<SlotId>>,
    /// For each slot so far used, live or cached, how many accepted draft tokens its state lacks.
    unreplayed: Vec<usize>,
    tree: Tree,
    reuse: Reuse,
}

/// Where a sequence may take over from the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reuse {
    Never,
    /// Every layer keeps all of its keys, so any whole block will do.
    AtBlocks,
    /// A state cannot be rewound, nor a window moved back, so they must have been saved there.
    AtCheckpoints,
}

#[derive(Debug)]
struct KvPool {
    blocks: Pool<BlockId>,
    window: Option<usize>,
    anchored: bool,
    /// The most blocks in one sequence's table, with its anchor.
    longest_table: usize,
}

impl Memory {
    pub fn new(config: &Config) -> Self {
        let pools = config.pools.iter().map(|pool| KvPool {
            blocks: Pool::new(pool.blocks),
            window: pool.window,
            anchored: pool.anchored,
            longest_table: config.longest_table(pool),
        });
        let has_windows = config.pools.iter().any(|pool| pool.window.is_some());
        let reuse = match (config.prefix_cache, has_windows || config.state_slots.is_some()) {
            (false, _) => Reuse::Never,
            (true, false) => Reuse::AtBlocks,
            (true, true) => Reuse::AtCheckpoints,
        };
        let (slots, tree) = (config.state_slots.map(Pool::new), Tree::new(config.pools.len()));
        Self { pools: pools.collect(), slots, unreplayed: Vec::new(), tree, reuse }
    }

    pub fn uses_checkpoints(&self) -> bool {
        self.reuse == Reuse::AtCheckpoints
    }

    /// How much of a shared prefix of this length could be reused.
    pub fn reusable(&self, shared: usize) -> usize {
        match self.reuse {
            Reuse::Never => 0,
            Reuse::AtBlocks => shared - shared % BLOCK_TOKENS,
            Reuse::AtCheckpoints => shared,
        }
    }

    /// Whether each pool can give what is needed of it, and one more block to each of `growing`
    /// sequences whose table may yet get longer.
    pub fn has_room(&self, needs: &[usize], growing: usize) -> bool {
        self.pools.iter().zip(needs).all(|(pool, need)| {
            let longest = pool.longest_table.saturating_mul(growing);
            let spare = growing.min(longest.saturating_sub(pool.blocks.active()));
            need + spare <= pool.blocks.available()
        })
    }

    /// Empties a family's cache. Its leases must have stopped publishing.
    pub fn forget(&mut self, family: Family) {
        for node in self.tree.pin_all(family) {
            for (pool, block) in self.pools.iter_mut().zip(self.tree.blocks_mut(node)) {
                if let Some(block) = block.take() {
                    pool.blocks.unlist(block, node);
                }
            }
            if let Some(slot) = self.tree[node].checkpoint.take() {
                self.slots().unlist(slot, node);
            }
            self.tree.unpin(node);
        }
        assert!(self.tree.root(family).is_none(), "a lease is still publishing");
    }

    /// Fills in the counts of blocks and slots.
    pub fn count(&self, stats: &mut Stats) {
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

    /// The largest part of any pool that a sequence of this length takes.
    pub fn part_taken_by(&self, tokens: usize) -> f64 {
        let part = |pool: &KvPool| {
            let blocks = tokens.div_ceil(BLOCK_TOKENS).min(pool.longest_table);
            blocks as f64 / pool.blocks.capacity() as f64
        };
        self.pools.iter().map(part).fold(0.0, f64::max)
    }

    /// Evicts if none is free. The caller has made sure that there is room.
    fn take_block(&mut self, pool: usize) -> BlockId {
        let block = self.pools[pool].blocks.take(|node| {
            self.tree.blocks_mut(node)[pool] = None;
            self.tree.prune(node);
        });
        block.expect("the pool has room")
    }

    /// Evicts if none is free.
    fn take_slot(&mut self) -> Option<SlotId> {
        self.slots.as_mut()?.take(|node| {
            self.tree[node].checkpoint = None;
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

    /// Whether a table that begins at this index holds the sequence's first block apart.
    fn has_anchor(&self, first: usize) -> bool {
        self.anchored && first > 0
    }

    /// The indices of the blocks to hold in order to compute `positions`. In a windowed pool they
    /// last for a step at least, and then each that leaves the window makes room for the next.
    fn table_for(&self, positions: &Range<usize>) -> Range<usize> {
        let first = self.first_visible(positions.start);
        let most = self.longest_table - usize::from(self.has_anchor(first));
        first..positions.end.div_ceil(BLOCK_TOKENS).min(first.saturating_add(most))
    }

    /// A window is part of a checkpoint, and is kept as one. Other blocks go strictly in the order
    /// of their release, which is what takes leaves before their parents.
    fn touch(&mut self, block: BlockId, worth: Worth) {
        self.blocks.touch(block, if self.window.is_some() { worth } else { Worth::Unproven });
    }
}
