//! Fair queueing: admits next the first waiting sequence of the tenant that was served least.
//!
//! Service is a weighted virtual token counter for each tenant, as in arXiv 2401.00588.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut};

use crate::sequence::{Arrival, Sequence};
use crate::{Refusal, SequenceCounts, ServiceClass, Share, TenantCounts, TenantId};

/// A generated token uses one of `max_num_seqs` for a whole step, so it costs more than a
/// prompt token.
const GENERATED_TOKEN_COST: f64 = 2.0;

/// Service is counted in fractions of a token, so that tokens cost something even at a high weight.
type Service = u128;
const SERVICE_A_TOKEN: f64 = (1 << 20) as f64;

/// Each class has its own queue and counters, so background work never counts against a tenant's
/// foreground work.
#[derive(Debug, Default)]
pub struct Queues(pub [FairQueue; 2]);

impl Index<ServiceClass> for Queues {
    type Output = FairQueue;

    fn index(&self, class: ServiceClass) -> &FairQueue {
        &self.0[class as usize]
    }
}

impl IndexMut<ServiceClass> for Queues {
    fn index_mut(&mut self, class: ServiceClass) -> &mut FairQueue {
        &mut self.0[class as usize]
    }
}

impl Queues {
    pub fn set_share(&mut self, tenant: TenantId, share: Share) {
        assert!(share.weight > 0.0 && share.max_running > 0, "{share:?} allows nothing");
        self.0.iter_mut().for_each(|queue| queue.update(tenant, |account| account.share = share));
    }

    pub fn set_counts_elsewhere(&mut self, tenant: TenantId, counts: SequenceCounts) {
        for (queue, models) in self.0.iter_mut().zip(counts.models) {
            let elsewhere = Elsewhere { running: counts.running, waiting: counts.waiting, models };
            queue.update(tenant, |account| account.elsewhere = elsewhere);
        }
    }

    pub fn add_counts_to(&self, tenants: &mut TenantCounts) {
        for (class, queue) in self.0.iter().enumerate() {
            let has_sequences = |it: &Account| it.running + it.waiting.len() > 0;
            for (&tenant, account) in queue.accounts.iter().filter(|(_, it)| has_sequences(it)) {
                let counts = tenants.entry(tenant).or_default();
                counts.running += account.running;
                counts.waiting += account.waiting.len();
                counts.models[class] += usize::from(account.running > 0);
            }
        }
    }

    /// Whether the tenant is below its `max_running`, which counts both classes and every model.
    pub fn may_run(&self, tenant: TenantId) -> bool {
        let running: usize = self.0.iter().map(|queue| queue.running_of(tenant)).sum();
        let Account { share, elsewhere, .. } = &self.0[0].accounts[&tenant];
        running + elsewhere.running < share.max_running
    }

    /// The next sequence of `class` whose tenant is below its `max_running`.
    pub fn front_that_may_run(&self, class: ServiceClass) -> Option<Arrival> {
        self[class].front_of(|tenant| self.may_run(tenant))
    }

    /// Checks that `tenant` may keep all its waiting sequences. Each class may have `limit` of them.
    /// A tenant may always use an equal share of that, or one flood would get everyone refused.
    pub fn check_length(
        &self,
        tenant: TenantId,
        class: ServiceClass,
        limit: usize,
    ) -> Result<(), Refusal> {
        let (queue, of_tenant) =
            (&self[class], |it: &FairQueue| it.accounts[&tenant].waiting.len());
        let Account { share: Share { max_waiting, .. }, elsewhere, .. } = queue.accounts[&tenant];
        if self.0.iter().map(of_tenant).sum::<usize>() + elsewhere.waiting > max_waiting {
            Err(Refusal::TenantQueueFull { limit: max_waiting })
        } else if queue.len > limit && of_tenant(queue) > limit.div_ceil(queue.tenants_waiting) {
            Err(Refusal::QueueFull { limit })
        } else {
            Ok(())
        }
    }
}

/// Admission never scans: it is logarithmic in the number of tenants and of waiting sequences.
#[derive(Debug, Default)]
pub struct FairQueue {
    accounts: BTreeMap<TenantId, Account>,
    /// The tenants that have waiting sequences and may run another, least served first.
    backlogged: BTreeSet<(Service, TenantId)>,
    /// The highest counter at which any tenant has been admitted, or served with no other waiting.
    /// A tenant that arrives below it is raised to it, so that idle time earns no credit and using
    /// an idle server runs up no debt.
    floor: Service,
    len: usize,
    running: usize,
    tenants_waiting: usize,
}

#[derive(Debug, Default)]
struct Account {
    share: Share,
    served: Service,
    running: usize,
    waiting: BTreeSet<QueueKey>,
    elsewhere: Elsewhere,
}

/// What a tenant has on the device's other models.
#[derive(Clone, Copy, Debug, Default)]
struct Elsewhere {
    running: usize,
    waiting: usize,
    /// How many of them run its sequences of this queue's class.
    models: usize,
}

/// Orders a tenant's own sequences. A preempted one goes first, because its client is mid-reply.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct QueueKey {
    is_new: bool,
    priority: i32,
    arrival: Arrival,
}

/// What a sequence's prompt has cost its tenant.
#[derive(Debug, Default)]
pub struct PromptCharge {
    /// Set when the sequence first starts running. After that the charge is final.
    pub cached_tokens: Option<usize>,
    charged: Service,
}

impl FairQueue {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn served(&self, tenant: TenantId) -> Service {
        self.accounts[&tenant].served
    }

    pub fn weight(&self, tenant: TenantId) -> f64 {
        self.accounts[&tenant].weight()
    }

    /// The sum of the weights of the tenants that have a sequence running.
    pub fn running_weight(&self) -> f64 {
        self.accounts.values().filter(|account| account.running > 0).map(Account::weight).sum()
    }

    /// How many sequences of this class are running or following.
    pub fn running(&self) -> usize {
        self.running
    }

    pub fn running_of(&self, tenant: TenantId) -> usize {
        self.accounts[&tenant].running
    }

    pub fn front(&self) -> Option<Arrival> {
        self.front_of(|_| true)
    }

    /// The next sequence of the least-served tenant that has nothing running.
    pub fn front_of_shut_out(&self) -> Option<Arrival> {
        self.front_of(|tenant| self.running_of(tenant) == 0)
    }

    fn front_of(&self, is_wanted: impl Fn(TenantId) -> bool) -> Option<Arrival> {
        let (_, tenant) = self.backlogged.iter().find(|&&(_, tenant)| is_wanted(tenant))?;
        self.accounts[tenant].waiting.first().map(|key| key.arrival)
    }

    pub fn push(&mut self, sequence: &Sequence) {
        let floor = self.floor;
        self.update(sequence.tenant(), |account| {
            account.served = account.served.max(floor);
            account.waiting.insert(QueueKey::of(sequence));
        });
        self.len += 1;
    }

    pub fn remove(&mut self, sequence: &Sequence) {
        self.update(sequence.tenant(), |account| {
            assert!(account.waiting.remove(&QueueKey::of(sequence)), "the sequence is not waiting");
        });
        self.len -= 1;
    }

    /// Counts a sequence as running and charges for the prompt tokens that it expects to compute,
    /// so that tenants take turns when several are admitted at once. Replaces any earlier estimate.
    pub fn admit(&mut self, sequence: &mut Sequence, skipped: usize) {
        self.remove(sequence);
        self.running += 1;
        self.floor = self.floor.max(self.served(sequence.tenant()));
        self.update(sequence.tenant(), |account| {
            account.running += 1;
            if !sequence.has_started() {
                let charge = account.cost((sequence.data.prompt().len() - skipped) as f64);
                let refund =
                    std::mem::replace(&mut sequence.queueing.prompt_charge.charged, charge);
                account.served = account.served - refund + charge;
            }
        });
    }

    pub fn stop_running(&mut self, sequence: &Sequence) {
        self.running -= 1;
        self.update(sequence.tenant(), |account| account.running -= 1);
    }

    /// Charges for one token, times `shares`: a sequence that holds several sequences' share of the
    /// memory pays for all of them.
    pub fn charge_generated_token(&mut self, tenant: TenantId, shares: f64) {
        self.update(tenant, |account| {
            account.served += account.cost(GENERATED_TOKEN_COST * shares)
        });
        if self.backlogged.iter().all(|&(_, waiting)| waiting == tenant) {
            self.floor = self.floor.max(self.served(tenant));
        }
    }

    /// Every change to an account goes through here, to keep `backlogged` and
    /// `tenants_waiting` right.
    fn update(&mut self, tenant: TenantId, change: impl FnOnce(&mut Account)) {
        let account = self.accounts.entry(tenant).or_default();
        self.backlogged.remove(&(account.served, tenant));
        self.tenants_waiting -= usize::from(!account.waiting.is_empty());
        change(account);
        self.tenants_waiting += usize::from(!account.waiting.is_empty());
        if !account.waiting.is_empty() && account.may_run() {
            self.backlogged.insert((account.served, tenant));
        }
    }
}

impl Account {
    fn may_run(&self) -> bool {
        self.running + self.elsewhere.running < self.share.max_running
    }

    /// A tenant's weight is divided among the models that it uses, so that using more gains nothing.
    fn weight(&self) -> f64 {
        self.share.weight / (1 + self.elsewhere.models) as f64
    }

    fn cost(&self, tokens: f64) -> Service {
        ((tokens * SERVICE_A_TOKEN / self.weight()) as u64).into()
    }
}

impl QueueKey {
    fn of(sequence: &Sequence) -> Self {
        let (priority, arrival) = (sequence.queueing.priority, sequence.arrival);
        Self { is_new: !sequence.has_started(), priority, arrival }
    }
}
