//! One model's view of the store, which is what its scheduler asks.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use slabserve_core::TenantId;
use slabserve_scheduler::{TierIndex, TierKey};

use super::TierStore;
use super::speeds::Speeds;

/// A tenant's id lasts only as long as the process, so keys are made from its name.
pub type TenantNames = fn(TenantId) -> Arc<str>;

pub struct ModelIndex {
    pub store: Arc<TierStore>,
    pub speeds: RefCell<Speeds>,
    /// The entries that are on their way from the device, each with the number of its batch.
    pub arriving: RefCell<BTreeMap<TierKey, u64>>,
    identity: [u8; 32],
    tenant_names: TenantNames,
    block_bytes: Vec<usize>,
    slot_bytes: usize,
}

impl ModelIndex {
    pub fn new(
        store: Arc<TierStore>,
        identity: [u8; 32],
        tenant_names: TenantNames,
        block_bytes: Vec<usize>,
        slot_bytes: usize,
    ) -> Self {
        let (speeds, arriving) = Default::default();
        Self { store, speeds, arriving, identity, tenant_names, block_bytes, slot_bytes }
    }

    pub fn bytes_of(&self, key: &TierKey) -> usize {
        self.block_bytes.get(usize::from(key.part)).copied().unwrap_or(self.slot_bytes)
    }
}

impl TierIndex for ModelIndex {
    fn seed(&self, tenant: TenantId) -> TierKey {
        let name = (self.tenant_names)(tenant);
        let tenant = u64::from_le_bytes(blake3::hash(name.as_bytes()).as_bytes().as_chunks().0[0]);
        let digest = blake3::keyed_hash(&self.identity, name.as_bytes()).into();
        TierKey { tenant, digest, ..TierKey::default() }
    }

    fn set_weight(&self, tenant: TenantId, weight: f64) {
        self.store.set_weight(self.seed(tenant).tenant, weight);
    }

    fn has_any(&self, first: &TierKey, last: &TierKey) -> bool {
        self.store.has_any(*first..=*last)
    }

    fn is_worth_loading(&self, keys: &[TierKey], tokens: usize) -> bool {
        let on_disk = keys.iter().filter(|key| !self.store.is_in_host(key));
        self.speeds.borrow().favour_reading(on_disk.map(|key| self.bytes_of(key)).sum(), tokens)
    }

    fn forget(&self, first: &TierKey, last: &TierKey) {
        self.arriving.borrow_mut().retain(|key, _| !(first..=last).contains(&key));
        self.store.forget(*first..=*last);
    }
}

impl fmt::Debug for ModelIndex {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("ModelIndex").finish_non_exhaustive()
    }
}
