//! Prefix cache lookup: finds the furthest position from which a sequence can resume.

use super::tree::NodeId;
use super::{CacheManager, CacheNamespace, Missing, Reuse};
use crate::{BLOCK_TOKENS, BlockId, TokenId};

/// A prefix cache hit. It holds no blocks, so it is valid only until the cache next changes.
#[derive(Debug, Default)]
pub struct Hit {
    /// How many tokens need no computing.
    pub tokens: usize,
    /// How many tokens the cache has seen before: more than `tokens` if a snapshot is missing.
    pub seen: usize,
    /// The tree node for each block of `tokens`. The last may be a partial block. If anything is
    /// `missing`, these are only the whole blocks that the pools have.
    pub(super) nodes: Vec<NodeId>,
    /// What has to come from the tiers first.
    pub missing: Option<Missing>,
}

impl CacheManager {
    pub fn look_up(&self, namespace: CacheNamespace, tokens: &[TokenId]) -> Hit {
        let Some(root) = self.tree.root(namespace) else { return Hit::default() };
        let mut nodes = self.intact_path(namespace, tokens);
        let (last, whole) = (*nodes.last().unwrap_or(&root), nodes.len() * BLOCK_TOKENS);
        if self.reuse == Reuse::AtBlocks {
            return Hit { tokens: whole, seen: whole, nodes, missing: None };
        }

        let closest = self.tree.closest_children(last, &tokens[whole..]);
        let intact = closest.filter(|&(child, _)| self.has_paged_blocks(child));
        let seen = whole + intact.map(|(_, common)| common).max().unwrap_or(0);
        let position = self.back_up_to_snapshot(root, &mut nodes, tokens);
        Hit { tokens: position, seen: seen.max(position), nodes, missing: None }
    }

    /// The nodes of the leading whole blocks that every pool without a window has.
    pub(super) fn intact_path(&self, namespace: CacheNamespace, tokens: &[TokenId]) -> Vec<NodeId> {
        let mut last = self.tree.root(namespace);
        let child = |block| {
            last = self.tree.child(last?, block).filter(|&child| self.has_paged_blocks(child));
            last
        };
        tokens.chunks_exact(BLOCK_TOKENS).map_while(child).collect()
    }

    /// For each pool, how many available blocks an allocation from `hit` to position `end` would
    /// use up.
    pub fn needs(&self, hit: &Hit, end: usize) -> Vec<usize> {
        if hit.missing.is_some() {
            return self.needs_to_load(hit, end);
        }
        let needs = self.pools.iter().enumerate().map(|(index, pool)| {
            let table = pool.table_for(&(hit.tokens..end));
            let whole = &hit.nodes[table.start..hit.tokens / BLOCK_TOKENS];
            let sink_block = self.sink_node(index, table.start, &hit.nodes);
            let listed = self.listed(index, whole).chain(self.listed(index, sink_block));
            table.len() + sink_block.len()
                - listed.filter(|&block| pool.blocks.is_held(block)).count()
        });
        needs.collect()
    }

    pub(super) fn listed(&self, pool: usize, nodes: &[NodeId]) -> impl Iterator<Item = BlockId> {
        nodes.iter().map(move |&node| self.tree.blocks(node)[pool].expect("a hit has its blocks"))
    }

    /// The first of `nodes`, if a table that begins at `first` keeps it as the attention sink.
    pub(super) fn sink_node<'a>(
        &self,
        pool: usize,
        first: usize,
        nodes: &'a [NodeId],
    ) -> &'a [NodeId] {
        &nodes[..usize::from(self.pools[pool].has_sink_block(first))]
    }

    /// Cuts a path of whole blocks back to its last snapshot, and returns that snapshot's position.
    fn back_up_to_snapshot(
        &self,
        root: NodeId,
        nodes: &mut Vec<NodeId>,
        tokens: &[TokenId],
    ) -> usize {
        loop {
            let (last, whole) = (*nodes.last().unwrap_or(&root), nodes.len() * BLOCK_TOKENS);
            for (short, len) in self.tree.short_children(last, &tokens[whole..]) {
                nodes.push(short);
                if self.can_resume(nodes, whole + len) {
                    return whole + len;
                }
                nodes.pop();
            }
            if self.can_resume(nodes, whole) {
                return whole;
            }
            nodes.pop();
        }
    }

    /// Whether every layer has what a query at `position`, the end of `nodes`, needs.
    fn can_resume(&self, nodes: &[NodeId], position: usize) -> bool {
        let Some(&last) = nodes.last() else { return true };
        let has_state = self.slots.is_none() || self.tree[last].snapshot.is_some();
        let mut windowed = self.pools.iter().enumerate().filter(|(_, pool)| pool.window.is_some());
        has_state
            && self.has_paged_blocks(last)
            && windowed.all(|(index, pool)| {
                let first = pool.first_visible(position);
                let mut visible = self.sink_node(index, first, nodes).iter().chain(&nodes[first..]);
                visible.all(|&node| self.tree.blocks(node)[index].is_some())
            })
    }

    fn has_paged_blocks(&self, node: NodeId) -> bool {
        let mut blocks = self.pools.iter().zip(self.tree.blocks(node));
        blocks.all(|(pool, block)| pool.window.is_some() || block.is_some())
    }
}
