//! How sequences fit pools of a given layout and size.

use slabserve_core::{BLOCK_TOKENS, CacheLayout, PoolSizes, StateKind};
use slabserve_scheduler::PoolConfig;

pub fn configs(cache: &CacheLayout, blocks: usize) -> Vec<PoolConfig> {
    let config = |kind: &StateKind| PoolConfig {
        window: kind.window(),
        keeps_sink: kind.keeps_sink(),
        blocks,
    };
    cache.kv_pools.iter().map(config).collect()
}

/// How many sequences of this length fit together, if they share nothing.
pub fn sequences_of(
    cache: &CacheLayout,
    sizes: PoolSizes,
    tokens: usize,
    max_batch_tokens: usize,
) -> usize {
    let in_pool = |pool: PoolConfig| {
        pool.blocks / tokens.div_ceil(BLOCK_TOKENS).min(pool.most_held(max_batch_tokens)).max(1)
    };
    let in_slots = cache.is_recurrent().then_some(sizes.slots);
    configs(cache, sizes.blocks)
        .into_iter()
        .map(in_pool)
        .chain(in_slots)
        .min()
        .unwrap_or(usize::MAX)
}

/// The blocks that each pool should have for one sequence. A model's own window does not lower
/// this, since the prefix cache has a use for the rest.
pub fn blocks_for(cache: &CacheLayout, tokens: usize, max_batch_tokens: usize) -> usize {
    let bound = bounded(cache, 0).map(|pool| pool.most_held(max_batch_tokens)).max();
    tokens.div_ceil(BLOCK_TOKENS).min(bound.unwrap_or(usize::MAX))
}

/// A sequence with bounded KV holds a chunk besides its bound. Returns the largest token budget
/// with which such a sequence can outgrow its pool, or `wanted` if there is none.
pub fn fitting_batch_tokens(
    cache: &CacheLayout,
    sizes: PoolSizes,
    wanted: usize,
    context: usize,
) -> usize {
    let fits = |&tokens: &usize| {
        let held = |pool: PoolConfig| pool.most_held(tokens).min(context.div_ceil(BLOCK_TOKENS));
        bounded(cache, sizes.blocks).all(|pool| held(pool) <= pool.blocks)
    };
    (1..=wanted).rev().find(fits).unwrap_or(wanted)
}

/// The pools whose window is a bound that the user set, and not the model's own.
fn bounded(cache: &CacheLayout, blocks: usize) -> impl Iterator<Item = PoolConfig> {
    configs(cache, blocks).into_iter().filter(|pool| pool.keeps_sink)
}
