//! Finds a further position to resume from in the tiers, and the units to load for it.
//!
//! The whole blocks that the pools without a window still have are shared, as in any hit. All the
//! rest is loaded into blocks and a slot of the sequence's own.

use super::{Allocation, CacheManager, CacheNamespace, Hit, Segment};
use crate::{BLOCK_TOKENS, BlockTable, CacheUnit, TierIndex, TierKey, TokenId};

/// What a hit has to load.
#[derive(Debug)]
pub struct Missing {
    /// Each entry's key, with the index of the block that it belongs to.
    entries: Vec<(usize, TierKey)>,
    pub saved_tokens: usize,
}

impl CacheManager {
    /// Returns a hit that goes further than `hit` with the tiers' help, or else `hit` itself.
    pub fn extend_from_tiers(
        &self,
        namespace: CacheNamespace,
        tokens: &[TokenId],
        hit: Hit,
    ) -> Hit {
        let Some(tiers) = &self.tiers else { return hit };
        let (index, least) = (&*tiers.index, hit.tokens + tiers.config.min_load_tokens);
        if tokens.len() < least {
            return hit;
        }
        let mut nodes = self.intact_path(namespace, tokens);
        let mut keys = vec![tiers.root_key(namespace)];
        keys.extend(nodes.iter().map(|&node| self.tree.key(node).expect("every node has a key")));
        for block in tokens.chunks_exact(BLOCK_TOKENS).skip(nodes.len()) {
            let key = keys[keys.len() - 1].child(block);
            let mut paged = (0..).zip(&self.pools).filter(|(_, pool)| pool.window.is_none());
            if !paged.all(|(part, _)| contains(index, key.with_part(part))) {
                break;
            }
            keys.push(key);
        }

        let Some(position) = self.back_up_in_tiers(index, &mut keys, tokens, least) else {
            return hit;
        };
        nodes.truncate(position / BLOCK_TOKENS);
        let entries = Vec::from_iter(self.entries_for(&keys, position, nodes.len()));
        let saved_tokens = position - hit.tokens;
        if !index.is_worth_loading(&Vec::from_iter(entries.iter().map(|it| it.1)), saved_tokens) {
            return hit;
        }
        let missing = Some(Missing { entries, saved_tokens });
        Hit { tokens: position, seen: hit.seen.max(position), nodes, missing }
    }

    /// Cuts the root's key and those of whole blocks back to the last position that can be resumed
    /// from, if that is at least `least`.
    fn back_up_in_tiers(
        &self,
        index: &dyn TierIndex,
        keys: &mut Vec<TierKey>,
        tokens: &[TokenId],
        least: usize,
    ) -> Option<usize> {
        let can_resume = |keys: &[TierKey], position: usize| {
            let mut entries = self.entries_for(keys, position, position / BLOCK_TOKENS);
            entries.all(|(_, key)| contains(index, key))
        };
        loop {
            let (last, whole) = (keys[keys.len() - 1], (keys.len() - 1) * BLOCK_TOKENS);
            let [first_child, last_child] = last.children();
            if self.uses_snapshots() && index.has_any(&first_child, &last_child) {
                let ends = least.max(whole + 1)..=tokens.len().min(whole + BLOCK_TOKENS - 1);
                for end in ends.rev() {
                    keys.push(last.child(&tokens[whole..end]));
                    if can_resume(keys, end) {
                        return Some(end);
                    }
                    keys.pop();
                }
            }
            if whole < least {
                return None;
            }
            if can_resume(keys, whole) {
                return Some(whole);
            }
            keys.pop();
        }
    }

    /// The entries that a query at `position` needs, besides the first `shared` blocks of the pools
    /// without a window. `keys` has the root's key, and one for each block up to `position`.
    fn entries_for(
        &self,
        keys: &[TierKey],
        position: usize,
        shared: usize,
    ) -> impl Iterator<Item = (usize, TierKey)> {
        let end = position.div_ceil(BLOCK_TOKENS);
        let blocks = (0..).zip(&self.pools).flat_map(move |(part, pool)| {
            let first = pool.window.map_or(shared, |_| pool.first_visible(position));
            let sink = pool.has_sink_block(first).then_some(0);
            sink.into_iter().chain(first..end).map(move |block| (block, part))
        });
        let state = self.slots.is_some().then_some((end - 1, TierKey::STATE));
        state
            .into_iter()
            .chain(blocks)
            .map(|(block, part)| (block, keys[block + 1].with_part(part)))
    }

    /// As [`Self::needs`], for a hit that has to load.
    pub(super) fn needs_to_load(&self, hit: &Hit, end: usize) -> Vec<usize> {
        let needs = self.pools.iter().enumerate().map(|(index, pool)| {
            let table = pool.table_for(&(hit.tokens..end));
            let shared = self.listed(index, pool.window.map_or(&hit.nodes, |_| &[]));
            table.len() + usize::from(pool.has_sink_block(table.start))
                - shared.filter(|&block| pool.blocks.is_held(block)).count()
        });
        needs.collect()
    }
}

impl Allocation {
    /// Holds what a hit that has to load shares with the pools.
    pub(super) fn hold_shared(&mut self, cache: &mut CacheManager, hit: &Hit, segment: Segment) {
        for pool in 0..cache.pools.len() {
            let shared = cache.pools[pool].window.map_or(&hit.nodes[..], |_| &[]);
            let blocks = Vec::from_iter(cache.listed(pool, shared));
            for &block in &blocks {
                cache.pools[pool].blocks.hold(block);
                cache.pools[pool].blocks.touch(block, segment);
            }
            let first = cache.pools[pool].first_visible(hit.tokens);
            self.tables.push(BlockTable { first, blocks, sink_block: None });
        }
    }

    /// Takes the attention sinks, and says which of the allocation's units each entry goes to.
    pub fn units_to_load(
        &mut self,
        cache: &mut CacheManager,
        missing: &Missing,
    ) -> Vec<(TierKey, CacheUnit)> {
        for (pool, table) in self.tables.iter_mut().enumerate() {
            if cache.pools[pool].has_sink_block(table.first) {
                table.sink_block = Some(cache.take_block(pool, self.tenant));
            }
        }
        self.slot.into_iter().for_each(|slot| *cache.unreplayed(slot) = 0);
        let unit = |&(block, key): &(usize, TierKey)| match key.part {
            TierKey::STATE => (key, CacheUnit::Slot(self.slot.expect("the model has slots"))),
            part => {
                let pool = usize::from(part);
                (key, CacheUnit::Block { pool, block: *self.tables[pool].block_mut(block) })
            }
        };
        missing.entries.iter().map(unit).collect()
    }
}

fn contains(index: &dyn TierIndex, key: TierKey) -> bool {
    index.has_any(&key, &key)
}
