//! Chooses which cached entry to evict: first the tenant by its share, then by segmented LRU.

use std::collections::BTreeMap;

use crate::TenantId;

/// A tenant's protected entries are evicted last while it has at most this many for each
/// probationary one. Without a limit, entries that were useful once would keep new ones out.
const PROTECTED_PER_PROBATIONARY: usize = 2;

/// A protected entry counts for this much of its tenant's share, so reuse earns a larger one.
const PROTECTED_COST: f64 = 0.5;

/// The two segments of the segmented LRU. Probationary entries are usually evicted first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Segment {
    #[default]
    Probationary,
    /// A second sequence has used the entry, or would have if it had been cached.
    Protected,
}

#[derive(Debug)]
pub struct Evictor<Id> {
    tenants: BTreeMap<TenantId, TenantEntries<Id>>,
    cached: usize,
    releases: u64,
}

#[derive(Debug)]
struct TenantEntries<Id> {
    weight: f64,
    /// The tenant's active and cached entries together.
    taken: usize,
    /// The cached entries of each segment, by time of release.
    segments: [BTreeMap<u64, Id>; 2],
}

impl<Id> Default for Evictor<Id> {
    fn default() -> Self {
        Self { tenants: BTreeMap::new(), cached: 0, releases: 0 }
    }
}

impl<Id> Evictor<Id> {
    /// Evicts from the tenant that takes the most of the pool for its weight.
    pub fn evict(&mut self) -> Option<Id> {
        let has_cached = |it: &&mut TenantEntries<Id>| it.segments.iter().any(|it| !it.is_empty());
        let tenants = self.tenants.values_mut().filter(has_cached);
        let tenant = tenants.max_by(|one, other| one.share().total_cmp(&other.share()))?;
        tenant.taken -= 1;
        self.cached -= 1;
        tenant.pop()
    }

    pub fn cached(&self) -> usize {
        self.cached
    }

    pub fn set_weight(&mut self, tenant: TenantId, weight: f64) {
        self.of(tenant).weight = weight;
    }

    pub fn note_taken(&mut self, tenant: TenantId) {
        self.of(tenant).taken += 1;
    }

    pub fn note_freed(&mut self, tenant: TenantId) {
        self.of(tenant).taken -= 1;
    }

    /// Adds an entry that has become cached, and returns its time of release.
    pub fn insert(&mut self, tenant: TenantId, segment: Segment, id: Id) -> u64 {
        self.cached += 1;
        self.releases += 1;
        let released_at = self.releases;
        self.of(tenant).segments[segment as usize].insert(released_at, id);
        released_at
    }

    /// Removes a cached entry that has become active.
    pub fn remove(&mut self, tenant: TenantId, segment: Segment, released_at: u64) {
        self.of(tenant).segments[segment as usize].remove(&released_at).expect("it is cached");
        self.cached -= 1;
    }

    fn of(&mut self, tenant: TenantId) -> &mut TenantEntries<Id> {
        let new = || TenantEntries { weight: 1.0, taken: 0, segments: Default::default() };
        self.tenants.entry(tenant).or_insert_with(new)
    }
}

impl<Id> TenantEntries<Id> {
    fn share(&self) -> f64 {
        let protected = self.segments[Segment::Protected as usize].len() as f64;
        (self.taken as f64 - protected * (1.0 - PROTECTED_COST)) / self.weight
    }

    /// A block is released after the blocks that follow it, and is protected if they are. So a
    /// protected entry goes only if it is the oldest of all, and leaves always go before parents.
    fn pop(&mut self) -> Option<Id> {
        let [probationary, protected] = &mut self.segments;
        let oldest = |it: &BTreeMap<u64, Id>| it.keys().next().copied().unwrap_or(u64::MAX);
        let has_too_many = protected.len() > PROTECTED_PER_PROBATIONARY * probationary.len();
        let from_protected = has_too_many && oldest(protected) < oldest(probationary);
        let segment = if from_protected { protected } else { probationary };
        segment.pop_first().map(|(_, id)| id)
    }
}
