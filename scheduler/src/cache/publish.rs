//! Publishes what a sequence has computed to the prefix cache, so that others can find it.
//!
//! This happens as soon as a row is planned: plans run in order, so any reader comes later. `fed`
//! always names the tokens that the sequence's rows have fed to the model.

use super::tree::NodeId;
use super::{Allocation, CacheManager, CacheNamespace, Hit, Reuse, Segment};
use crate::{BLOCK_TOKENS, BlockId, TokenId};

impl Allocation {
    pub(super) fn start_publishing(
        &mut self,
        cache: &mut CacheManager,
        namespace: CacheNamespace,
        hit: &Hit,
    ) {
        if cache.reuse == Reuse::Never {
            return;
        }
        let root = cache.tree.pin_root(namespace);
        cache.tree[root].key = cache.tiers.as_ref().map(|tiers| tiers.root_key(namespace));
        self.path.push(root);
        self.path.extend(hit.nodes.iter().take(hit.tokens / BLOCK_TOKENS));
        cache.tree.pin(self.tip());
        cache.tree.unpin(root);
    }

    pub fn is_publishing(&self) -> bool {
        !self.path.is_empty()
    }

    pub fn stop_publishing(&mut self, cache: &mut CacheManager) {
        if let Some(tip) = std::mem::take(&mut self.path).pop() {
            cache.tree.unpin(tip);
        }
    }

    /// Lists the new whole blocks of the pools without a window.
    pub fn publish_blocks(&mut self, cache: &mut CacheManager, fed: &[TokenId]) {
        if !self.is_publishing() {
            return;
        }
        for (index, tokens) in fed.chunks_exact(BLOCK_TOKENS).enumerate().skip(self.path.len() - 1)
        {
            let parent = self.tip();
            self.path.push(cache.tree.pin_child(parent, tokens));
            cache.tree.unpin(parent);
            for pool in 0..self.tables.len() {
                if cache.pools[pool].window.is_none() {
                    self.share_block(cache, pool, index);
                }
            }
            cache.offer(self.tip());
        }
    }

    /// Publishes the rest of what a query after `fed` needs: windows, partly filled blocks and the
    /// recurrent state. Whole blocks must already be published, and no later token planned.
    pub fn publish_snapshot(
        &mut self,
        cache: &mut CacheManager,
        fed: &[TokenId],
        segment: Segment,
    ) {
        // While a copy is due, nothing has been computed and its target holds nothing yet.
        let has_computed = !fed.is_empty() && self.copies.is_empty();
        if !(cache.uses_snapshots() && self.is_publishing() && has_computed) {
            return;
        }
        let whole_blocks = fed.len() / BLOCK_TOKENS;
        for pool in 0..self.tables.len() {
            if cache.pools[pool].window.is_some() {
                let sink_block = self.tables[pool].sink_block.map(|_| 0);
                for index in (self.tables[pool].first..whole_blocks).chain(sink_block) {
                    let block = self.share_block(cache, pool, index);
                    cache.pools[pool].blocks.touch(block, segment);
                    cache.offer(self.path[index + 1]);
                }
            }
        }

        let rest = &fed[whole_blocks * BLOCK_TOKENS..];
        if rest.is_empty() {
            self.list_state(cache, self.tip(), segment);
            return cache.offer(self.tip());
        }
        let short = cache.tree.pin_child(self.tip(), rest);
        for (pool, table) in self.tables.iter_mut().enumerate() {
            // The sequence goes on writing this block, but only past the listed tokens.
            let listed = cache.list_block(pool, short, *table.block_mut(whole_blocks));
            cache.pools[pool].blocks.touch(listed, segment);
        }
        self.list_state(cache, short, segment);
        cache.offer(short);
        cache.tree.unpin(short);
    }

    /// Lists a whole block, or swaps it for an identical one that is already listed. A sequence
    /// that holds a listed block thus holds those before it too, so they cannot be evicted first.
    fn share_block(&mut self, cache: &mut CacheManager, pool: usize, index: usize) -> BlockId {
        let own = self.tables[pool].block_mut(index);
        let listed = cache.list_block(pool, self.path[index + 1], *own);
        cache.pools[pool].blocks.hold(listed);
        cache.pools[pool].blocks.release(std::mem::replace(own, listed));
        listed
    }

    /// Lists the recurrent state as a snapshot, which freezes its slot: see [`Self::claim_slot`].
    fn list_state(&self, cache: &mut CacheManager, node: NodeId, segment: Segment) {
        let (Some(own), Some(slots)) = (self.slot, &mut cache.slots) else { return };
        let listed = *cache.tree[node].snapshot.get_or_insert_with(|| {
            slots.list(own, node);
            own
        });
        slots.touch(listed, segment);
    }

    fn tip(&self) -> NodeId {
        *self.path.last().expect("the sequence is publishing")
    }
}

impl CacheManager {
    /// Lists `own` in the node unless the node already has a block. Returns the node's block.
    fn list_block(&mut self, pool: usize, node: NodeId, own: BlockId) -> BlockId {
        *self.tree.blocks_mut(node)[pool].get_or_insert_with(|| {
            self.pools[pool].blocks.list(own, node);
            own
        })
    }
}
