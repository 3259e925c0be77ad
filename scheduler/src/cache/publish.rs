//! Lists what a sequence has computed, so that others can find it.
//!
//! This happens as soon as a row is planned: plans run in order, so any reader comes later. `fed`
//! always names the tokens that the sequence's rows have fed to the model.

use super::tree::NodeId;
use super::{Family, Hit, Lease, Memory, Reuse, Worth};
use crate::{BLOCK_TOKENS, BlockId, TokenId};

impl Lease {
    pub(super) fn start_publishing(&mut self, memory: &mut Memory, family: Family, hit: &Hit) {
        if memory.reuse == Reuse::Never {
            return;
        }
        let root = memory.tree.pin_root(family);
        self.path.push(root);
        self.path.extend(&hit.nodes[..hit.tokens / BLOCK_TOKENS]);
        memory.tree.pin(self.tip());
        memory.tree.unpin(root);
    }

    pub fn is_publishing(&self) -> bool {
        !self.path.is_empty()
    }

    pub fn stop_publishing(&mut self, memory: &mut Memory) {
        if let Some(tip) = std::mem::take(&mut self.path).pop() {
            memory.tree.unpin(tip);
        }
    }

    /// Lists the new whole blocks of the pools without a window.
    pub fn publish_blocks(&mut self, memory: &mut Memory, fed: &[TokenId]) {
        if !self.is_publishing() {
            return;
        }
        for (index, tokens) in fed.chunks_exact(BLOCK_TOKENS).enumerate().skip(self.path.len() - 1)
        {
            let parent = self.tip();
            self.path.push(memory.tree.pin_child(parent, tokens));
            memory.tree.unpin(parent);
            for pool in 0..self.tables.len() {
                if memory.pools[pool].window.is_none() {
                    self.share_block(memory, pool, index);
                }
            }
        }
    }

    /// Lists all else that a query after `fed` needs: windows, partly filled blocks and the state.
    /// The whole blocks must be published, and no further token planned.
    pub fn publish_checkpoint(&mut self, memory: &mut Memory, fed: &[TokenId], worth: Worth) {
        // While a copy is due, nothing has been computed and its target holds nothing yet.
        let has_computed = !fed.is_empty() && self.copies.is_empty();
        if !(memory.uses_checkpoints() && self.is_publishing() && has_computed) {
            return;
        }
        let whole_blocks = fed.len() / BLOCK_TOKENS;
        for pool in 0..self.tables.len() {
            if memory.pools[pool].window.is_some() {
                let anchor = self.tables[pool].anchor.map(|_| 0);
                for index in (self.tables[pool].first..whole_blocks).chain(anchor) {
                    let block = self.share_block(memory, pool, index);
                    memory.pools[pool].touch(block, worth);
                }
            }
        }

        let rest = &fed[whole_blocks * BLOCK_TOKENS..];
        if rest.is_empty() {
            return self.list_state(memory, self.tip(), worth);
        }
        let short = memory.tree.pin_child(self.tip(), rest);
        for (pool, table) in self.tables.iter_mut().enumerate() {
            // The sequence goes on writing this block, but only past the listed tokens.
            let listed = memory.list_block(pool, short, *table.at(whole_blocks));
            memory.pools[pool].touch(listed, worth);
        }
        self.list_state(memory, short, worth);
        memory.tree.unpin(short);
    }

    /// Lists a whole block, or trades it for its twin if that is listed already. So whoever holds
    /// a listed block holds those before it too, and they cannot be evicted first.
    fn share_block(&mut self, memory: &mut Memory, pool: usize, index: usize) -> BlockId {
        let own = self.tables[pool].at(index);
        let listed = memory.list_block(pool, self.path[index + 1], *own);
        memory.pools[pool].blocks.hold(listed);
        memory.pools[pool].blocks.release(std::mem::replace(own, listed));
        listed
    }

    /// Listing a slot freezes it: see [`Self::claim_slot`].
    fn list_state(&self, memory: &mut Memory, node: NodeId, worth: Worth) {
        let (Some(own), Some(slots)) = (self.slot, &mut memory.slots) else { return };
        let listed = *memory.tree[node].checkpoint.get_or_insert_with(|| {
            slots.list(own, node);
            own
        });
        slots.touch(listed, worth);
    }

    fn tip(&self) -> NodeId {
        *self.path.last().expect("the sequence is publishing")
    }
}

impl Memory {
    /// Returns the node's block, which is `own` unless it had one.
    fn list_block(&mut self, pool: usize, node: NodeId, own: BlockId) -> BlockId {
        *self.tree.blocks_mut(node)[pool].get_or_insert_with(|| {
            self.pools[pool].blocks.list(own, node);
            own
        })
    }
}
