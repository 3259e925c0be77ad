//! The process's Prometheus recorder.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use metrics::{
    Histogram, counter, describe_counter, describe_gauge, describe_histogram, histogram,
};
use metrics_exporter_prometheus::{
    Matcher, PrometheusBuilder, PrometheusHandle, PrometheusRecorder,
};

use super::compat::{Peer, aliases};
use super::engine_meter::EngineSeries;
use super::labels::{ModelLabel, name_tenant, with_model};
use super::{DEFAULT_TENANT, catalog, request_meter, tier_logger};
use crate::request::TenantId;

const SAMPLES_PER_UPKEEP: usize = 1024;

static EXPORTER: OnceLock<Exporter> = OnceLock::new();

struct Exporter {
    handle: PrometheusHandle,
    peers: BTreeSet<Peer>,
    /// Every model that was ever registered.
    models: Mutex<BTreeSet<ModelLabel>>,
}

/// Starts recording. Until then, recording a metric does nothing. A second call changes nothing.
pub(super) fn install(peers: &[Peer]) {
    EXPORTER.get_or_init(|| {
        let recorder = recorder();
        let handle = recorder.handle();
        metrics::set_global_recorder(recorder).expect("nothing else installs a recorder");
        Exporter { handle, peers: peers.iter().copied().collect(), models: Mutex::default() }
    });
}

/// Every metric in Prometheus's text format.
pub fn render() -> String {
    let Some(Exporter { handle, peers, models }) = EXPORTER.get() else { return String::new() };
    let page = handle.render();
    let models = models.lock().expect("nothing panics under this lock").clone();
    let more: String = peers.iter().map(|&peer| aliases(peer, &page, &models)).collect();
    page + &more
}

/// Registers the tenant's series at zero, because Prometheus's `rate` misses the first increment of
/// a series that was absent before it.
pub fn register_tenant(id: TenantId, name: &Arc<str>) {
    name_tenant(id, name.clone());
    request_meter::register_counters(name, None);
}

/// Registers the model's series at zero, as the default tenant would have them.
pub fn register_model(model: &ModelLabel) {
    EngineSeries::new(model);
    counter!(catalog::CACHE_HIT_TOKENS, with_model(&[], Some(model))).increment(0);
    request_meter::register_counters(&DEFAULT_TENANT.into(), Some(model));
    for name in catalog::LATENCIES {
        let _empty = histogram!(name, model.of_latency(&DEFAULT_TENANT.into()));
    }
    if let Some(exporter) = EXPORTER.get() {
        exporter.models.lock().expect("nothing panics under this lock").insert(model.clone());
    }
}

/// The recorder keeps raw samples until a scrape or an upkeep folds them into buckets. Upkeep by
/// count bounds that memory without a timer that would wake an idle server.
pub(super) fn observe(histogram: &Histogram, sample: f64) {
    static SAMPLES: AtomicUsize = AtomicUsize::new(0);
    histogram.record(sample);
    if SAMPLES.fetch_add(1, Ordering::Relaxed).is_multiple_of(SAMPLES_PER_UPKEEP)
        && let Some(exporter) = EXPORTER.get()
    {
        exporter.handle.run_upkeep();
    }
}

pub(super) fn recorder() -> PrometheusRecorder {
    let mut builder = PrometheusBuilder::new();
    for (name, _, buckets) in catalog::HISTOGRAMS {
        builder = builder
            .set_buckets_for_metric(Matcher::Full(name.into()), buckets)
            .expect("every histogram has buckets");
    }
    let recorder = builder.build_recorder();
    metrics::with_local_recorder(&recorder, describe_all);
    recorder
}

fn describe_all() {
    for (name, help) in catalog::GAUGES {
        describe_gauge!(name, help);
    }
    for (name, help) in catalog::COUNTERS {
        describe_counter!(name, help);
    }
    for (name, help, _) in catalog::HISTOGRAMS {
        describe_histogram!(name, help);
    }
    for name in [catalog::KERNEL_FALLBACKS, catalog::UNAUTHORIZED, catalog::DROPPED_LOG_LINES] {
        counter!(name).increment(0);
    }
    drop(tier_logger());
}
