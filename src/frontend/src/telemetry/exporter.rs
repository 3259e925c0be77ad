//! The process's Prometheus recorder.

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use metrics::{
    Histogram, counter, describe_counter, describe_gauge, describe_histogram, histogram,
};
use metrics_exporter_prometheus::{
    Matcher, PrometheusBuilder, PrometheusHandle, PrometheusRecorder,
};
use slabserve_engine::SchedulerStats;

use super::compat::{Peer, aliases};
use super::{DEFAULT_TENANT, catalog, record_pool, request_meter};

const SAMPLES_PER_UPKEEP: usize = 1024;

static EXPORTER: OnceLock<Exporter> = OnceLock::new();

struct Exporter {
    handle: PrometheusHandle,
    peers: BTreeSet<Peer>,
    model_name: String,
}

/// Starts recording. Until then, recording a metric does nothing. A second call changes nothing.
pub(super) fn install(peers: &[Peer], model_name: &str) {
    EXPORTER.get_or_init(|| {
        let recorder = recorder();
        let handle = recorder.handle();
        metrics::set_global_recorder(recorder).expect("nothing else installs a recorder");
        Exporter { handle, peers: peers.iter().copied().collect(), model_name: model_name.into() }
    });
}

/// Every metric in Prometheus's text format.
pub fn render() -> String {
    let Some(Exporter { handle, peers, model_name }) = EXPORTER.get() else { return String::new() };
    let page = handle.render();
    let more: String = peers.iter().map(|&peer| aliases(peer, &page, model_name)).collect();
    page + &more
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
    metrics::with_local_recorder(&recorder, register_at_zero);
    recorder
}

/// Prometheus's `rate` misses the first increment of a series that was absent before it.
fn register_at_zero() {
    for (name, help) in catalog::GAUGES {
        describe_gauge!(name, help);
    }
    for (name, help) in catalog::COUNTERS {
        describe_counter!(name, help);
    }
    for (name, help, _) in catalog::HISTOGRAMS {
        describe_histogram!(name, help);
        let _empty = histogram!(name);
    }
    for name in [
        catalog::STEPS,
        catalog::CACHE_HIT_TOKENS,
        catalog::UNAUTHORIZED,
        catalog::DROPPED_LOG_LINES,
    ] {
        counter!(name).increment(0);
    }
    record_pool(&SchedulerStats::default());
    request_meter::register_tenant(&DEFAULT_TENANT.into());
}
