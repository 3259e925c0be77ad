//! Offers the tiers what the tree lists.
//!
//! An offer holds nothing. It names a node, and stands for whatever that node lists once the offer
//! is taken. So a slow tier costs the pools no memory, and misses what is evicted meanwhile.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use super::tree::NodeId;
use super::{CacheManager, CacheNamespace};
use crate::{CacheUnit, TierConfig, TierIndex, TierKey};

#[derive(Debug)]
pub struct Tiers {
    pub index: Rc<dyn TierIndex>,
    pub config: TierConfig,
    /// Each offered node, oldest first, and whether it had a snapshot then.
    offers: BTreeMap<u64, (NodeId, bool)>,
    places: HashMap<NodeId, u64>,
    offered_snapshots: usize,
    next_place: u64,
}

impl Tiers {
    pub fn root_key(&self, namespace: CacheNamespace) -> TierKey {
        self.index.seed(namespace.tenant).root(namespace)
    }

    fn withdraw(&mut self, node: NodeId) {
        let offer = self.places.remove(&node).and_then(|place| self.offers.remove(&place));
        self.offered_snapshots -= offer.map_or(0, |(_, has_snapshot)| usize::from(has_snapshot));
    }
}

impl CacheManager {
    pub fn set_tiers(&mut self, index: Rc<dyn TierIndex>, config: TierConfig) {
        let (offers, places) = Default::default();
        self.tiers =
            Some(Tiers { index, config, offers, places, offered_snapshots: 0, next_place: 0 });
    }

    /// Puts the node at the back of the queue. A tier that has it already counts that as a use.
    pub(super) fn offer(&mut self, node: NodeId) {
        let Some(tiers) = &mut self.tiers else { return };
        let has_snapshot = self.tree[node].snapshot.is_some();
        tiers.withdraw(node);
        tiers.offers.insert(tiers.next_place, (node, has_snapshot));
        tiers.places.insert(node, tiers.next_place);
        tiers.offered_snapshots += usize::from(has_snapshot);
        tiers.next_place += 1;
    }

    pub fn offered_nodes(&self) -> usize {
        self.tiers.as_ref().map_or(0, |tiers| tiers.offers.len())
    }

    /// Offers are about as old as what they name, so the first comes near eviction when they make
    /// up nearly all that a pool can give.
    pub fn has_store_due(&self) -> bool {
        let Some(tiers) = &self.tiers else { return false };
        let is_due = |offered: usize, available: usize, capacity: usize| {
            let margin = tiers.config.store_ahead * capacity as f64;
            offered > 0 && offered as f64 + margin > available as f64
        };
        let (mut blocks, mut slots) = (self.pools.iter().map(|it| &it.blocks), self.slots.iter());
        blocks.any(|pool| is_due(tiers.offers.len(), pool.available(), pool.capacity()))
            || slots.any(|it| is_due(tiers.offered_snapshots, it.available(), it.capacity()))
    }

    /// Takes the oldest offer if it is due, and returns what its node still lists.
    pub fn next_store(&mut self) -> Option<Vec<(TierKey, CacheUnit)>> {
        let is_due = self.has_store_due();
        let tiers = self.tiers.as_mut().filter(|_| is_due)?;
        let &(node, _) = tiers.offers.values().next()?;
        tiers.withdraw(node);
        let Some(key) = self.tree.key(node) else { return Some(Vec::new()) };
        let blocks = self.tree.blocks(node).iter().enumerate().filter_map(|(pool, block)| {
            Some((key.with_part(pool as u8), CacheUnit::Block { pool, block: (*block)? }))
        });
        let mut units = Vec::from_iter(blocks);
        // A slot that still has draft tokens to replay does not say so in its bytes.
        let slot = self.tree[node].snapshot.filter(|&slot| *self.unreplayed(slot) == 0);
        units.extend(slot.map(|slot| (key.with_part(TierKey::STATE), CacheUnit::Slot(slot))));
        Some(units)
    }
}
