//! Metrics, logs and traces. `catalog.rs` lists every metric; nothing outside this module names one.

mod catalog;
mod compat;
mod exporter;
mod log_queue;
mod logging;
mod options;
mod otel_settings;
mod pool_map;
mod refusals;
mod request_meter;
mod tenant_sums;
#[cfg(test)]
pub(crate) mod tests;
mod traces;
mod waiting;

use std::time::Duration;

use metrics::{counter, gauge, histogram};
use slabserve_engine::{SchedulerStats, Stat};

use exporter::observe;
pub use exporter::render;
pub use logging::{Log, LogFormat};
pub use options::TelemetryOptions;
pub use pool_map::{PoolMap, pool_map};
pub use refusals::{Refusal, RefusalLog};
pub use request_meter::{RequestMeter, register_tenant};
pub use tenant_sums::sum_over_tenants;
pub use traces::{Origin, REQUEST_ID_HEADER};
pub use waiting::WaitingCall;

/// The label of requests that belong to no configured tenant.
pub const DEFAULT_TENANT: &str = "default";

/// The engine's [`StatLogger`](slabserve_engine::StatLogger).
pub fn record(stat: Stat) {
    match stat {
        Stat::Scheduler(stats) => record_pool(&stats),
        Stat::PoolMap(map, stats) => pool_map::record(&map, &stats),
        Stat::Step { tokens } => record_step(tokens),
        Stat::QueueTime(waited) => record_queue_time(waited),
    }
}

fn record_pool(stats: &SchedulerStats) {
    let SchedulerStats { active_blocks: active, cached_blocks: cached, free_blocks: free, .. } =
        *stats;
    gauge!(catalog::SLAB_BLOCKS, "state" => "active").set(active as f64);
    gauge!(catalog::SLAB_BLOCKS, "state" => "cached").set(cached as f64);
    gauge!(catalog::SLAB_BLOCKS, "state" => "free").set(free as f64);
    let share = |active, others| active as f64 / usize::max(active + others, 1) as f64;
    let of_blocks = share(active, cached + free);
    let of_slots = share(stats.active_slots, stats.cached_slots + stats.free_slots);
    gauge!(catalog::SLAB_OCCUPANCY).set(of_blocks);
    gauge!(catalog::POOL_PRESSURE).set(of_blocks.max(of_slots));
    gauge!(catalog::STATE_SLOTS, "state" => "active").set(stats.active_slots as f64);
    gauge!(catalog::STATE_SLOTS, "state" => "cached").set(stats.cached_slots as f64);
    gauge!(catalog::STATE_SLOTS, "state" => "free").set(stats.free_slots as f64);
    gauge!(catalog::RUNNING).set(stats.running as f64);
    waiting::record_queue_length(stats.waiting);
    counter!(catalog::PREEMPTIONS).absolute(stats.preemptions);
    counter!(catalog::ENCODED_TOKENS).absolute(stats.encoded_tokens);
    counter!(catalog::UNSNAPSHOTTED_TOKENS).absolute(stats.unsnapshotted_tokens);
    counter!(catalog::SPEC_DRAFTED_TOKENS).absolute(stats.drafted_tokens);
    counter!(catalog::SPEC_ACCEPTED_TOKENS).absolute(stats.accepted_tokens);
}

fn record_step(tokens: usize) {
    counter!(catalog::STEPS).increment(1);
    observe(&histogram!(catalog::STEP_TOKENS), tokens as f64);
}

pub fn record_unauthorized() {
    counter!(catalog::UNAUTHORIZED).increment(1);
}

/// How long a request waited for its first step.
fn record_queue_time(waited: Duration) {
    observe(&histogram!(catalog::QUEUE_TIME), waited.as_secs_f64());
}
