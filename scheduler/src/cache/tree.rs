//! The prefix cache's index: a tree whose paths are token prefixes, with one block on each edge.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use crate::{BLOCK_TOKENS, BlockId, CacheScope, SlotId, TenantId, TierKey, TokenId, Variant};

/// A *short* node has less than a block of tokens. It marks a snapshot, and is always a leaf.
///
/// A node lives while it lists something, has a child or is pinned.
#[derive(Debug)]
pub struct PrefixTree {
    /// The map is ordered, so that a node's children lie together, sorted by their tokens. It
    /// leaves out each node's [`Node::near_child`].
    edges: BTreeMap<Edge, NodeId>,
    nodes: Vec<Option<Node>>,
    vacant: Vec<NodeId>,
    /// Each node's block in each pool. Keeping them here saves a heap allocation for each node.
    blocks: Vec<Option<BlockId>>,
    pools: usize,
}

/// Groups the sequences that may share a prefix. Each namespace has its own root.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CacheNamespace {
    pub tenant: TenantId,
    pub scope: CacheScope,
    pub variant: Variant,
    pub first_token: TokenId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(u32);

#[derive(Debug)]
pub struct Node {
    /// The recurrent state after exactly the tokens from the root to the end of this node.
    pub snapshot: Option<SlotId>,
    /// Its name in the tiers, if there are any. A child derives its own from its parent's.
    pub key: Option<TierKey>,
    edge: Edge,
    /// Counts the node's children, and the sequences that will add their next block below it.
    pins: usize,
    short_children: usize,
    /// Most nodes have one child, which is kept here to spare a search.
    near_child: Option<NodeId>,
    /// How many more children are in [`PrefixTree::edges`].
    far_children: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Edge {
    Root(CacheNamespace),
    /// The tokens are padded with zeros, so that the derived order is lexicographic.
    Child {
        parent: NodeId,
        tokens: [TokenId; BLOCK_TOKENS],
        len: u8,
    },
}

impl PrefixTree {
    pub fn new(pools: usize) -> Self {
        Self {
            edges: BTreeMap::new(),
            nodes: Vec::new(),
            vacant: Vec::new(),
            blocks: Vec::new(),
            pools,
        }
    }

    /// For each pool, a block that begins with the keys and values of the node's tokens.
    pub fn blocks(&self, id: NodeId) -> &[Option<BlockId>] {
        &self.blocks[id.0 as usize * self.pools..][..self.pools]
    }

    pub fn blocks_mut(&mut self, id: NodeId) -> &mut [Option<BlockId>] {
        &mut self.blocks[id.0 as usize * self.pools..][..self.pools]
    }

    /// `None` if the node has left the tree.
    pub fn key(&self, id: NodeId) -> Option<TierKey> {
        self.nodes[id.0 as usize].as_ref()?.key
    }

    pub fn root(&self, namespace: CacheNamespace) -> Option<NodeId> {
        self.edges.get(&Edge::Root(namespace)).copied()
    }

    pub fn child(&self, parent: NodeId, tokens: &[TokenId]) -> Option<NodeId> {
        let Node { near_child, far_children, .. } = self[parent];
        let near = near_child.filter(|&it| self[it].edge.tokens_below(parent) == Some(tokens));
        if near.is_some() || far_children == 0 {
            return near;
        }
        self.edges.get(&Edge::child(parent, tokens)).copied()
    }

    /// The short children with which `tokens` begin, and their lengths, longest first.
    pub fn short_children(
        &self,
        parent: NodeId,
        tokens: &[TokenId],
    ) -> impl Iterator<Item = (NodeId, usize)> {
        let longest = if self[parent].short_children > 0 { BLOCK_TOKENS - 1 } else { 0 };
        let lengths = (1..=longest.min(tokens.len())).rev();
        lengths.filter_map(move |len| Some((self.child(parent, &tokens[..len])?, len)))
    }

    /// The near child and the children that sort on either side of `tokens`, each with the length
    /// of its common prefix with `tokens`. No other child has a longer one.
    pub fn closest_children(
        &self,
        parent: NodeId,
        tokens: &[TokenId],
    ) -> impl Iterator<Item = (NodeId, usize)> {
        let wanted = Edge::child(parent, &tokens[..tokens.len().min(BLOCK_TOKENS)]);
        let sides = [self.edges.range(..wanted).next_back(), self.edges.range(wanted..).next()];
        let far = sides.into_iter().flatten().map(|(_, &child)| child);
        far.chain(self[parent].near_child).filter_map(move |child| {
            Some((child, common_prefix(self[child].edge.tokens_below(parent)?, tokens)))
        })
    }

    /// Finds or adds the root, and pins it.
    pub fn pin_root(&mut self, namespace: CacheNamespace) -> NodeId {
        self.pin_or_add(self.root(namespace), Edge::Root(namespace))
    }

    /// Finds or adds the child, and pins it.
    pub fn pin_child(&mut self, parent: NodeId, tokens: &[TokenId]) -> NodeId {
        self.pin_or_add(self.child(parent, tokens), Edge::child(parent, tokens))
    }

    fn pin_or_add(&mut self, found: Option<NodeId>, edge: Edge) -> NodeId {
        let id = found.unwrap_or_else(|| self.add(edge));
        self.pin(id);
        id
    }

    fn add(&mut self, edge: Edge) -> NodeId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.nodes.push(None);
            self.blocks.resize(self.nodes.len() * self.pools, None);
            NodeId(self.nodes.len() as u32 - 1)
        });
        let key = match edge {
            Edge::Root(_) => None,
            Edge::Child { parent, tokens, len } => {
                self[parent].key.map(|key| key.child(&tokens[..len.into()]))
            }
        };
        self.nodes[id.0 as usize] = Some(Node {
            snapshot: None,
            key,
            edge,
            pins: 0,
            short_children: 0,
            near_child: None,
            far_children: 0,
        });
        if let Edge::Child { parent, len, .. } = edge {
            self[parent].pins += 1;
            self[parent].short_children += usize::from(usize::from(len) < BLOCK_TOKENS);
            if *self[parent].near_child.get_or_insert(id) == id {
                return id;
            }
            self[parent].far_children += 1;
        }
        self.edges.insert(edge, id);
        id
    }

    pub fn pin(&mut self, id: NodeId) {
        self[id].pins += 1;
    }

    pub fn unpin(&mut self, id: NodeId) {
        self[id].pins -= 1;
        self.prune(id);
    }

    /// Removes the node if it is unused, then any ancestors that this leaves unused.
    pub fn prune(&mut self, mut id: NodeId) {
        while self.is_unused(id) {
            let Edge::Child { parent, len, .. } = self.remove(id).edge else { return };
            self[parent].pins -= 1;
            self[parent].short_children -= usize::from(usize::from(len) < BLOCK_TOKENS);
            id = parent;
        }
    }

    fn is_unused(&self, id: NodeId) -> bool {
        let Node { pins, snapshot, .. } = self[id];
        pins == 0 && snapshot.is_none() && self.blocks(id).iter().all(Option::is_none)
    }

    /// Pins each of a namespace's nodes, so that they can be emptied one by one.
    pub fn pin_all(&mut self, namespace: CacheNamespace) -> Vec<NodeId> {
        let (mut pending, mut pinned) = (Vec::from_iter(self.root(namespace)), Vec::new());
        while let Some(id) = pending.pop() {
            let edges = self.edges.range(Edge::child(id, &[])..);
            pending
                .extend(edges.map_while(|(edge, &child)| edge.tokens_below(id).and(Some(child))));
            pending.extend(self[id].near_child);
            self.pin(id);
            pinned.push(id);
        }
        pinned
    }

    fn remove(&mut self, id: NodeId) -> Node {
        let node = self.nodes[id.0 as usize].take().expect("the node is in the tree");
        self.vacant.push(id);
        if let Edge::Child { parent, .. } = node.edge {
            if self[parent].near_child.take_if(|near| *near == id).is_some() {
                return node;
            }
            self[parent].far_children -= 1;
        }
        self.edges.remove(&node.edge);
        node
    }
}

impl Edge {
    fn child(parent: NodeId, tokens: &[TokenId]) -> Self {
        let mut padded = [0; BLOCK_TOKENS];
        padded[..tokens.len()].copy_from_slice(tokens);
        Self::Child { parent, tokens: padded, len: tokens.len() as u8 }
    }

    /// The edge's tokens, if it leads from `node` to a child.
    fn tokens_below(&self, node: NodeId) -> Option<&[TokenId]> {
        match self {
            Self::Child { parent, tokens, len } if *parent == node => {
                Some(&tokens[..usize::from(*len)])
            }
            _ => None,
        }
    }
}

impl Index<NodeId> for PrefixTree {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        self.nodes[id.0 as usize].as_ref().expect("the node is in the tree")
    }
}

impl IndexMut<NodeId> for PrefixTree {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        self.nodes[id.0 as usize].as_mut().expect("the node is in the tree")
    }
}

pub fn common_prefix(one: &[TokenId], other: &[TokenId]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one == other).count()
}
