//! The metrics of the prefix cache's host and disk tiers. All models share them.

use std::sync::Arc;

use metrics::{counter, gauge, histogram};
use slabserve_engine::{Tier, TierFault, TierLogger, TierStat};

use super::{catalog, observe};

const FAULTS: [(TierFault, &str); 4] = [
    (TierFault::LostEntry, "lost_entry"),
    (TierFault::SlowRead, "slow_read"),
    (TierFault::DroppedWrite, "dropped_write"),
    (TierFault::FailedWrite, "failed_write"),
];

/// Registers the series of both tiers at zero. One that is off keeps a limit of zero.
pub fn tier_logger() -> TierLogger {
    let faults = FAULTS.map(|(it, kind)| (it, counter!(catalog::TIER_FAULTS, "kind" => kind)));
    let tiers = ["host", "disk"].map(|tier| {
        let labels = [("tier", tier)];
        let counters =
            [catalog::TIER_HIT_TOKENS, catalog::TIER_LOADED_BYTES, catalog::TIER_STORED_BYTES];
        (
            [catalog::TIER_BYTES, catalog::TIER_LIMIT].map(|name| gauge!(name, &labels)),
            counters.map(|name| counter!(name, &labels)),
            [catalog::TIER_LOAD_TIME, catalog::TIER_STORE_TIME].map(|it| histogram!(it, &labels)),
        )
    });
    Arc::new(move |stat| {
        let series = |tier| &tiers[usize::from(tier == Tier::Disk)];
        match stat {
            TierStat::Size { tier, bytes, limit } => {
                let ([held, allowed], ..) = series(tier);
                held.set(bytes as f64);
                allowed.set(limit as f64);
            }
            TierStat::Stored { tier, bytes, time } => {
                let (_, [.., stored], [_, store_time]) = series(tier);
                stored.increment(bytes as u64);
                observe(store_time, time.as_secs_f64());
            }
            TierStat::Loaded { tier, tokens, bytes, time } => {
                let (_, [hits, loaded, _], [load_time, _]) = series(tier);
                hits.increment(tokens as u64);
                loaded.increment(bytes as u64);
                observe(load_time, time.as_secs_f64());
            }
            TierStat::Fault(fault) => {
                faults.iter().filter(|it| it.0 == fault).for_each(|it| it.1.increment(1));
            }
        }
    })
}
