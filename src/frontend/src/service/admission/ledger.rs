//! Counts what each tenant holds of something that all of them share.

use std::collections::BTreeMap;

use crate::request::TenantId;

#[derive(Default)]
pub struct Ledger {
    /// A tenant that holds nothing has no entry.
    by_tenant: BTreeMap<TenantId, usize>,
    total: usize,
}

impl Ledger {
    pub fn of(&self, tenant: TenantId) -> usize {
        self.by_tenant.get(&tenant).copied().unwrap_or(0)
    }

    pub fn total(&self) -> usize {
        self.total
    }

    /// A tenant may always use an equal share of `limit`, or one tenant's flood would get everyone
    /// else refused.
    pub fn has_room(&self, tenant: TenantId, more: usize, limit: usize) -> bool {
        let tenants = self.by_tenant.len() + usize::from(self.of(tenant) == 0);
        self.total + more <= limit || self.of(tenant) + more <= limit.div_ceil(tenants)
    }

    pub fn add(&mut self, tenant: TenantId, amount: usize) {
        self.set(tenant, self.of(tenant) + amount);
    }

    pub fn remove(&mut self, tenant: TenantId, amount: usize) {
        self.set(tenant, self.of(tenant) - amount);
    }

    fn set(&mut self, tenant: TenantId, amount: usize) {
        self.total = self.total - self.by_tenant.remove(&tenant).unwrap_or(0) + amount;
        self.by_tenant.extend((amount > 0).then_some((tenant, amount)));
    }
}
