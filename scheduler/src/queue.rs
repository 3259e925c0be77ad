//! Who is admitted next: the oldest waiting sequence of the tenant that has been served least.
//!
//! Service is a virtual token counter for each tenant, as in arXiv 2401.00588.

use std::collections::{BTreeMap, BTreeSet};

use crate::TenantId;
use crate::sequence::{Arrival, Sequence};

/// A generated token keeps a seat for a whole step, so it counts for more than a prompt token.
const GENERATED_TOKEN_COST: u64 = 2;

/// No operation scans: each is logarithmic in the number of tenants and of waiting sequences.
#[derive(Debug, Default)]
pub struct FairQueue {
    accounts: BTreeMap<TenantId, Account>,
    /// The tenants that have waiting sequences, least served first.
    backlogged: BTreeSet<(u64, TenantId)>,
    /// The highest counter at which any tenant has been admitted. One that turns up below it is
    /// lifted to it, so that idle time earns no credit with which to shut the others out later.
    floor: u64,
    len: usize,
}

#[derive(Debug, Default)]
struct Account {
    served: u64,
    /// A preempted sequence is older than any of its tenant's that never ran, so it sorts first.
    waiting: BTreeSet<Arrival>,
}

/// What a sequence's prompt has cost its tenant.
#[derive(Debug, Default)]
pub struct Bill {
    /// Set when it first starts running. After that the charge is final.
    pub cached_tokens: Option<usize>,
    charged: usize,
}

impl FairQueue {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn served(&self, tenant: TenantId) -> u64 {
        self.accounts[&tenant].served
    }

    pub fn front(&self) -> Option<Arrival> {
        let (_, tenant) = self.backlogged.first()?;
        self.accounts[tenant].waiting.first().copied()
    }

    pub fn push(&mut self, sequence: &Sequence) {
        let floor = self.floor;
        self.update(sequence.tenant(), |account| {
            account.served = account.served.max(floor);
            account.waiting.insert(sequence.arrival);
        });
        self.len += 1;
    }

    pub fn remove(&mut self, sequence: &Sequence) {
        self.update(sequence.tenant(), |account| {
            assert!(account.waiting.remove(&sequence.arrival), "the sequence is not waiting");
        });
        self.len -= 1;
    }

    /// Removes a sequence and charges for all of its prompt that it expects to compute, so that
    /// seats which come free together go to tenants in turn. This replaces any earlier estimate.
    pub fn admit(&mut self, sequence: &mut Sequence, skipped: usize) {
        self.remove(sequence);
        self.floor = self.floor.max(self.served(sequence.tenant()));
        if sequence.bill.cached_tokens.is_none() {
            let charge = sequence.prompt().len() - skipped;
            let refund = std::mem::replace(&mut sequence.bill.charged, charge);
            self.update(sequence.tenant(), |account| {
                account.served = account.served - refund as u64 + charge as u64;
            });
        }
    }

    pub fn charge_generated_token(&mut self, tenant: TenantId) {
        self.update(tenant, |account| account.served += GENERATED_TOKEN_COST);
    }

    /// Every change to an account goes through here, which keeps `backlogged` true to it.
    fn update(&mut self, tenant: TenantId, change: impl FnOnce(&mut Account)) {
        let account = self.accounts.entry(tenant).or_default();
        self.backlogged.remove(&(account.served, tenant));
        change(account);
        if !account.waiting.is_empty() {
            self.backlogged.insert((account.served, tenant));
        }
    }
}
