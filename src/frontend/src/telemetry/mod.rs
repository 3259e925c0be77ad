//! Metrics, logs and traces. `catalog.rs` lists every metric; nothing outside this module names one.

mod catalog;
mod compat;
mod engine_meter;
mod exporter;
mod labels;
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
mod tier_meter;
mod traces;
mod waiting;

use metrics::counter;

pub use engine_meter::EngineMeter;
use exporter::observe;
pub use exporter::{register_model, register_tenant, render};
pub use labels::{ModelLabel, tenant_name};
pub use logging::{Log, LogFormat};
pub use options::TelemetryOptions;
pub use pool_map::{PoolMap, pool_map};
pub use refusals::{Refusal, RefusalLog};
pub use request_meter::RequestMeter;
pub use tenant_sums::sum_over_tenants;
pub use tier_meter::tier_logger;
pub use traces::{Origin, REQUEST_ID_HEADER};
pub use waiting::WaitingCall;

/// The label of requests that belong to no configured tenant.
pub const DEFAULT_TENANT: &str = "default";

pub fn record_kernel_fallbacks(count: usize) {
    counter!(catalog::KERNEL_FALLBACKS).increment(count as u64);
}

pub fn record_unauthorized() {
    counter!(catalog::UNAUTHORIZED).increment(1);
}
