//! One tier's entries, within a limit that its tenants share by weight.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use slabserve_scheduler::TierKey;

pub struct FairLru<Value> {
    entries: BTreeMap<TierKey, Entry<Value>>,
    tenants: BTreeMap<u64, Tenant>,
    uses: u64,
    pub bytes: u64,
    pub limit: u64,
}

struct Entry<Value> {
    value: Value,
    bytes: u64,
    used_at: u64,
}

struct Tenant {
    weight: f64,
    bytes: u64,
    by_use: BTreeMap<u64, TierKey>,
}

impl<Value> FairLru<Value> {
    pub fn new(limit: u64) -> Self {
        Self { entries: BTreeMap::new(), tenants: BTreeMap::new(), uses: 0, bytes: 0, limit }
    }

    pub fn set_weight(&mut self, tenant: u64, weight: f64) {
        self.tenant(tenant).weight = weight;
    }

    pub fn keys(&self, range: RangeInclusive<TierKey>) -> impl Iterator<Item = TierKey> {
        self.entries.range(range).map(|(&key, _)| key)
    }

    pub fn contains(&self, key: &TierKey) -> bool {
        self.entries.contains_key(key)
    }

    /// Makes the entry its tenant's most recently used.
    pub fn touch(&mut self, key: &TierKey) -> Option<&Value> {
        let (entry, tenant) = (self.entries.get_mut(key)?, self.tenants.get_mut(&key.tenant)?);
        self.uses += 1;
        tenant.by_use.remove(&std::mem::replace(&mut entry.used_at, self.uses));
        tenant.by_use.insert(self.uses, *key);
        Some(&entry.value)
    }

    /// Adds an entry, and returns those that were evicted for it. It may be among them.
    pub fn insert(&mut self, key: TierKey, bytes: u64, value: Value) -> Vec<TierKey> {
        self.remove(&key);
        if bytes > self.limit {
            return vec![key];
        }
        (self.uses, self.bytes) = (self.uses + 1, self.bytes + bytes);
        let used_at = self.uses;
        self.entries.insert(key, Entry { value, bytes, used_at });
        let tenant = self.tenant(key.tenant);
        tenant.bytes += bytes;
        tenant.by_use.insert(used_at, key);
        std::iter::from_fn(|| if self.bytes > self.limit { self.evict() } else { None }).collect()
    }

    /// Evicts the least recently used entry of the tenant that has the most for its weight.
    pub fn evict(&mut self) -> Option<TierKey> {
        let share = |tenant: &Tenant| tenant.bytes as f64 / tenant.weight;
        let holders = self.tenants.values().filter(|tenant| tenant.bytes > 0);
        let largest = holders.max_by(|one, other| share(one).total_cmp(&share(other)))?;
        let key = *largest.by_use.values().next()?;
        self.remove(&key);
        Some(key)
    }

    pub fn remove(&mut self, key: &TierKey) {
        let Some(Entry { bytes, used_at, .. }) = self.entries.remove(key) else { return };
        self.bytes -= bytes;
        let tenant = self.tenant(key.tenant);
        tenant.bytes -= bytes;
        tenant.by_use.remove(&used_at);
    }

    pub fn remove_range(&mut self, range: RangeInclusive<TierKey>) -> Vec<TierKey> {
        let keys = Vec::from_iter(self.keys(range));
        keys.iter().for_each(|key| self.remove(key));
        keys
    }

    /// Removes every entry, and keeps the weights.
    pub fn clear(&mut self) {
        while self.evict().is_some() {}
    }

    fn tenant(&mut self, tenant: u64) -> &mut Tenant {
        let new = || Tenant { weight: 1.0, bytes: 0, by_use: BTreeMap::new() };
        self.tenants.entry(tenant).or_insert_with(new)
    }
}
