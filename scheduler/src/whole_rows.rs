//! Divides a step among an encoder's sequences, which cannot be cut into chunks.
//!
//! No one step can be fair to tenants whose texts are longer than their shares of it. So each tenant
//! has a counter of its tokens, and the one with the lowest gets the next row.

use std::collections::{BTreeMap, VecDeque};

use crate::TenantId;
use crate::budget::Grants;
use crate::sequence::{Demand, Sequence};

/// The weighted tokens of each tenant that has rows left, above those of the least served.
#[derive(Debug, Default)]
pub struct WholeRows(BTreeMap<TenantId, f64>);

impl WholeRows {
    /// The last row may pass the budget. `running` is oldest first.
    pub fn divide<'a>(
        &mut self,
        mut budget: usize,
        running: impl Iterator<Item = &'a mut Sequence>,
    ) -> Grants<'a> {
        let mut queues = BTreeMap::<TenantId, VecDeque<_>>::new();
        for sequence in running.filter(|sequence| sequence.demand() != Demand::Nothing) {
            queues.entry(sequence.tenant()).or_default().push_back(sequence);
        }
        // A tenant that was away starts level with the least served, so idle time earns no credit.
        self.0.retain(|tenant, _| queues.contains_key(tenant));
        let least = self.0.values().copied().reduce(f64::min).unwrap_or(0.0);
        self.0.values_mut().for_each(|served| *served -= least);
        for &tenant in queues.keys() {
            self.0.entry(tenant).or_default();
        }

        let mut grants = Grants::new();
        while budget > 0 {
            let served = |tenant: &TenantId| self.0[tenant];
            let backlogged = queues.iter_mut().filter(|(_, queue)| !queue.is_empty());
            let next = backlogged.min_by(|one, other| served(one.0).total_cmp(&served(other.0)));
            let Some(sequence) = next.and_then(|(_, queue)| queue.pop_front()) else { break };
            let tokens = sequence.data.len();
            *self.0.entry(sequence.tenant()).or_default() +=
                tokens as f64 / sequence.queueing.share.weight;
            budget = budget.saturating_sub(tokens);
            grants.push((sequence, tokens));
        }
        grants
    }
}
