//! Groups what a model's layers keep into the pools that the scheduler counts.

use anyhow::{Context, Result};
use bytesize::ByteSize;
use slabserve_kernels::{Slab, Stateful};
use slabserve_scheduler::{BLOCK_TOKENS, PoolConfig, StateKind};

/// Attention layers with the same window share a pool of blocks. All recurrent state shares slots.
#[derive(Clone)]
pub struct Pools {
    /// Of each pool of blocks.
    kinds: Vec<StateKind>,
    /// One block of every pool. Zero if the model has no attention.
    pub block_bytes: usize,
    /// Zero if the model has no recurrent layer.
    pub slot_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct PoolSizes {
    /// In each pool.
    pub blocks: usize,
    pub slots: usize,
}

impl Pools {
    pub fn of(states: &[&dyn Stateful]) -> Self {
        let mut pools = Self { kinds: Vec::new(), block_bytes: 0, slot_bytes: 0 };
        for state in states {
            if state.kind() == StateKind::Recurrent {
                pools.slot_bytes += state.unit_bytes();
                continue;
            }
            pools.block_bytes += state.unit_bytes();
            if !pools.kinds.contains(&state.kind()) {
                pools.kinds.push(state.kind());
            }
        }
        pools
    }

    pub fn allocate(&self, states: &[&dyn Stateful], sizes: PoolSizes) -> Result<Vec<Slab>> {
        let slab = |state: &&dyn Stateful| {
            let pool = self.kinds.iter().position(|&kind| kind == state.kind());
            let mut slab =
                state.new_slab(if pool.is_some() { sizes.blocks } else { sizes.slots })?;
            slab.pool = pool;
            Ok(slab)
        };
        states.iter().map(slab).collect::<Result<_>>().with_context(|| {
            let size = ByteSize(self.bytes(sizes) as u64);
            format!("cannot allocate {size} for the pools; lower --kv-tokens, --kv-memory or --state-slots")
        })
    }

    /// For sizing them, where each block has a twin in the pools of a draft model.
    pub fn beside(&self, draft: Option<&Self>) -> Self {
        let block_bytes = self.block_bytes + draft.map_or(0, |draft| draft.block_bytes);
        Self { block_bytes, ..self.clone() }
    }

    pub fn count(&self) -> usize {
        self.kinds.len()
    }

    pub fn is_recurrent(&self) -> bool {
        self.slot_bytes > 0
    }

    /// Such a model can resume only at a checkpoint, which may lie inside a block.
    pub fn needs_checkpoints(&self) -> bool {
        self.is_recurrent() || self.kinds.iter().any(|&kind| kind != StateKind::PagedKv)
    }

    pub fn bytes(&self, sizes: PoolSizes) -> usize {
        sizes
            .blocks
            .saturating_mul(self.block_bytes)
            .saturating_add(sizes.slots.saturating_mul(self.slot_bytes))
    }

    /// How many sequences of this length fit together, if they share nothing.
    pub fn sequences_of(&self, tokens: usize, sizes: PoolSizes, step_tokens: usize) -> usize {
        let in_pool = |pool: PoolConfig| {
            pool.blocks / tokens.div_ceil(BLOCK_TOKENS).min(pool.most_held(step_tokens)).max(1)
        };
        let in_slots = self.is_recurrent().then_some(sizes.slots);
        self.configs(sizes.blocks).into_iter().map(in_pool).chain(in_slots).min().unwrap_or(0)
    }

    /// The blocks that each pool should have for one sequence. A model's own window does not lower
    /// this, since the cache has a use for the rest.
    pub fn blocks_for(&self, tokens: usize, step_tokens: usize) -> usize {
        let bound = self.anchored(0).map(|pool| pool.most_held(step_tokens)).max();
        tokens.div_ceil(BLOCK_TOKENS).min(bound.unwrap_or(usize::MAX))
    }

    /// A bounded sequence holds a chunk besides its bound. Chunks shrink if only that would keep it
    /// from outrunning a small pool.
    pub fn fitting_step(&self, sizes: PoolSizes, step_tokens: usize, context: usize) -> usize {
        let fits = |&step: &usize| {
            let mut pools = self.anchored(sizes.blocks);
            pools
                .all(|pool| pool.most_held(step).min(context.div_ceil(BLOCK_TOKENS)) <= pool.blocks)
        };
        (1..=step_tokens).rev().find(fits).unwrap_or(step_tokens)
    }

    fn anchored(&self, blocks: usize) -> impl Iterator<Item = PoolConfig> {
        self.configs(blocks).into_iter().filter(|pool| pool.anchored)
    }

    pub fn configs(&self, blocks: usize) -> Vec<PoolConfig> {
        let config = |kind: &StateKind| PoolConfig {
            window: kind.window(),
            anchored: kind.is_anchored(),
            blocks,
        };
        self.kinds.iter().map(config).collect()
    }
}
