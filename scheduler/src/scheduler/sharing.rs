//! What the schedulers of one device's models tell each other, so that a tenant's weight and limits
//! hold across them.

use std::collections::BTreeMap;

use super::Scheduler;
use crate::ServiceClass::{Background, Foreground};
use crate::{ServiceClass, TenantId};

/// A tenant that has no sequence has no entry.
pub type TenantCounts = BTreeMap<TenantId, SequenceCounts>;

/// One tenant's sequences on some number of models.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SequenceCounts {
    pub running: usize,
    pub waiting: usize,
    /// For each class, how many of the models have one running.
    pub models: [usize; 2],
}

/// A model's claim on the device's time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeviceClaim {
    pub class: ServiceClass,
    /// The sum of the weights of the tenants that its next step would serve.
    pub weight: f64,
}

impl Scheduler {
    pub fn add_counts_to(&self, tenants: &mut TenantCounts) {
        self.waiting.add_counts_to(tenants);
    }

    /// Replaces what this scheduler knows of the tenants' sequences on all other models.
    pub fn set_counts_elsewhere(&mut self, tenants: TenantCounts) {
        if tenants == self.counts_elsewhere {
            return;
        }
        for &tenant in self.counts_elsewhere.keys().chain(tenants.keys()) {
            let counts = tenants.get(&tenant).copied().unwrap_or_default();
            self.waiting.set_counts_elsewhere(tenant, counts);
        }
        self.counts_elsewhere = tenants;
    }

    pub fn has_sequences_elsewhere(&self, tenant: TenantId) -> bool {
        self.counts_elsewhere.contains_key(&tenant)
    }

    /// Admits what now fits, and returns `None` if even then no sequence can be stepped.
    pub fn claim_device(&mut self) -> Option<DeviceClaim> {
        self.admit_waiting();
        let class = if self.has_foreground_running() { Foreground } else { Background };
        let mut ready = self.running.values().filter(|it| !it.is_paused && it.load.is_none());
        let can_step = ready.any(|it| !self.sits_out(it));
        can_step.then(|| DeviceClaim { class, weight: self.waiting[class].running_weight() })
    }
}
