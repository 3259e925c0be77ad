//! The metrics of the prefix cache's host and disk tiers. All models share them.

use std::sync::Arc;

use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};
use slabserve_engine::{Tier, TierFault, TierLogger, TierStat};

use super::{catalog, observe};

const FAULTS: [(TierFault, &str); 4] = [
    (TierFault::LostEntry, "lost_entry"),
    (TierFault::SlowRead, "slow_read"),
    (TierFault::DroppedWrite, "dropped_write"),
    (TierFault::FailedWrite, "failed_write"),
];

struct TierSeries {
    bytes: Gauge,
    limit: Gauge,
    hit_tokens: Counter,
    loaded_bytes: Counter,
    stored_bytes: Counter,
    load_time: Histogram,
    store_time: Histogram,
}

/// Registers the series of both tiers at zero. One that is off keeps a limit of zero.
pub fn tier_logger() -> TierLogger {
    let faults = FAULTS.map(|(it, kind)| (it, counter!(catalog::TIER_FAULTS, "kind" => kind)));
    let tiers = ["host", "disk"].map(TierSeries::new);
    Arc::new(move |stat| {
        let series = |tier| &tiers[usize::from(tier == Tier::Disk)];
        match stat {
            TierStat::Size { tier, bytes, limit } => {
                series(tier).bytes.set(bytes as f64);
                series(tier).limit.set(limit as f64);
            }
            TierStat::Stored { tier, bytes, time } => {
                series(tier).stored_bytes.increment(bytes as u64);
                observe(&series(tier).store_time, time.as_secs_f64());
            }
            TierStat::Loaded { tier, tokens, bytes, time } => {
                series(tier).hit_tokens.increment(tokens as u64);
                series(tier).loaded_bytes.increment(bytes as u64);
                observe(&series(tier).load_time, time.as_secs_f64());
            }
            TierStat::Fault(fault) => {
                faults.iter().filter(|it| it.0 == fault).for_each(|it| it.1.increment(1));
            }
        }
    })
}

impl TierSeries {
    fn new(tier: &'static str) -> Self {
        let labels = [("tier", tier)];
        Self {
            bytes: gauge!(catalog::TIER_BYTES, &labels),
            limit: gauge!(catalog::TIER_LIMIT, &labels),
            hit_tokens: counter!(catalog::TIER_HIT_TOKENS, &labels),
            loaded_bytes: counter!(catalog::TIER_LOADED_BYTES, &labels),
            stored_bytes: counter!(catalog::TIER_STORED_BYTES, &labels),
            load_time: histogram!(catalog::TIER_LOAD_TIME, &labels),
            store_time: histogram!(catalog::TIER_STORE_TIME, &labels),
        }
    }
}
