//! What the scheduler knows of the tiers below the pools: the keys of their entries, and an index.

use std::fmt::Debug;

use crate::cache::CacheNamespace;
use crate::sequence::Arrival;
use crate::{CacheUnit, TenantId, TokenId};

/// Answers from memory, at once, what the tiers hold.
pub trait TierIndex: Debug {
    /// The key from which all of a tenant's others on this model are derived.
    fn seed(&self, tenant: TenantId) -> TierKey;

    fn set_weight(&self, tenant: TenantId, weight: f64);

    /// Whether there is an entry from the first key to the second. Equal keys ask for one entry.
    fn has_any(&self, first: &TierKey, last: &TierKey) -> bool;

    /// Whether loading these entries is quicker than computing this many tokens.
    fn is_worth_loading(&self, keys: &[TierKey], tokens: usize) -> bool;

    /// Drops the entries from the first key to the second, and any that are on their way.
    fn forget(&self, first: &TierKey, last: &TierKey);
}

#[derive(Clone, Copy, Debug)]
pub struct TierConfig {
    /// A unit is stored when no more than this share of its pool would be evicted before it. At 1,
    /// it is stored as soon as it is computed.
    pub store_ahead: f64,
    /// A load must save at least this many tokens, which is above zero.
    pub min_load_tokens: usize,
}

/// Names one unit's contents, in any process. The order keeps each tenant's keys together, then
/// each namespace's, and then those of each block's children.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TierKey {
    pub tenant: u64,
    pub namespace: u64,
    pub parent: u64,
    /// A digest of the seed, the namespace and every token up to the unit's end.
    pub digest: [u8; 32],
    /// The index of a KV pool, or [`Self::STATE`].
    pub part: u8,
}

/// The units that a sequence waits for. It holds them, but only for as long as it is
/// [loading](crate::Scheduler::is_loading).
#[derive(Debug)]
pub struct Load {
    pub id: LoadId,
    /// How many tokens it saves over what the pools have.
    pub tokens: usize,
    pub units: Vec<(TierKey, CacheUnit)>,
}

/// Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoadId {
    pub(crate) arrival: Arrival,
    pub(crate) number: u64,
}

impl TierKey {
    pub const STATE: u8 = u8::MAX;

    pub(crate) fn root(self, namespace: CacheNamespace) -> Self {
        let CacheNamespace { scope, variant, first_token, .. } = namespace;
        let adapter = variant.adapter.map_or(0, |adapter| adapter.0 as u32 + 1);
        let words = [adapter, variant.is_long.into(), first_token].map(u32::to_le_bytes);
        let root = self.derive(&[&scope.0[..], words.as_flattened()].concat());
        Self { namespace: root.short_digest(), ..root }
    }

    /// The key of the block, whole or not, that follows this one with these tokens.
    pub(crate) fn child(self, tokens: &[TokenId]) -> Self {
        self.derive(&Vec::from_iter(tokens.iter().flat_map(|token| token.to_le_bytes())))
    }

    pub(crate) fn with_part(self, part: u8) -> Self {
        Self { part, ..self }
    }

    /// The first and the last key that a child of this one can have.
    pub(crate) fn children(self) -> [Self; 2] {
        let parent = self.short_digest();
        [0, u8::MAX].map(|byte| Self { parent, digest: [byte; 32], part: byte, ..self })
    }

    /// The first and the last key of this one's namespace.
    pub(crate) fn whole_namespace(self) -> [Self; 2] {
        let [first, last] = self.children();
        [Self { parent: 0, ..first }, Self { parent: u64::MAX, ..last }]
    }

    fn derive(self, bytes: &[u8]) -> Self {
        let digest = blake3::keyed_hash(&self.digest, bytes).into();
        Self { parent: self.short_digest(), digest, part: 0, ..self }
    }

    fn short_digest(self) -> u64 {
        u64::from_le_bytes(self.digest.as_chunks().0[0])
    }
}
