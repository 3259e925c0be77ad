//! Metrics and logs. `catalog.rs` lists every metric; nothing outside this module names one.

mod catalog;
mod exporter;
mod logging;
mod request_meter;
#[cfg(test)]
pub(crate) mod tests;

use std::time::Duration;

use metrics::{counter, gauge, histogram};
use slabserve_scheduler::Stats;

use exporter::observe;
pub use exporter::{install, render};
pub use logging::init_logging;
pub use request_meter::RequestMeter;

/// The label of requests that belong to no configured tenant.
pub const DEFAULT_TENANT: &str = "default";

pub fn record_pool(stats: &Stats) {
    let Stats { active_blocks: active, cached_blocks: cached, free_blocks: free, .. } = *stats;
    gauge!(catalog::SLAB_BLOCKS, "state" => "active").set(active as f64);
    gauge!(catalog::SLAB_BLOCKS, "state" => "cached").set(cached as f64);
    gauge!(catalog::SLAB_BLOCKS, "state" => "free").set(free as f64);
    gauge!(catalog::SLAB_OCCUPANCY).set(active as f64 / (active + cached + free).max(1) as f64);
    gauge!(catalog::STATE_SLOTS, "state" => "active").set(stats.active_slots as f64);
    gauge!(catalog::STATE_SLOTS, "state" => "cached").set(stats.cached_slots as f64);
    gauge!(catalog::STATE_SLOTS, "state" => "free").set(stats.free_slots as f64);
    gauge!(catalog::RUNNING).set(stats.running as f64);
    gauge!(catalog::WAITING).set(stats.waiting as f64);
    counter!(catalog::PREEMPTIONS).absolute(stats.preemptions);
    counter!(catalog::CACHE_HIT_TOKENS).absolute(stats.cache_hit_tokens);
    counter!(catalog::UNCHECKPOINTED_TOKENS).absolute(stats.uncheckpointed_tokens);
}

pub fn record_step(tokens: usize) {
    counter!(catalog::STEPS).increment(1);
    observe(&histogram!(catalog::STEP_TOKENS), tokens as f64);
}

/// How long a request waited for its first step.
pub fn record_queue_time(waited: Duration) {
    observe(&histogram!(catalog::QUEUE_TIME), waited.as_secs_f64());
}
