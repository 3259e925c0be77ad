use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use metrics_exporter_prometheus::PrometheusRecorder;
use slabserve_engine::{SchedulerStats, Stat};

use super::*;
use crate::request::{TenantId, Usage};

/// A recorder of one test's own, so that tests can run side by side.
pub struct Scraper(PrometheusRecorder);

impl Scraper {
    pub fn new() -> Self {
        let recorder = exporter::recorder();
        metrics::with_local_recorder(&recorder, || register_model(&label("tiny", false)));
        Self(recorder)
    }

    /// Takes this thread's metrics until the guard is dropped.
    pub fn attach(&self) -> metrics::LocalRecorderGuard<'_> {
        metrics::set_default_local_recorder(&self.0)
    }

    /// The sum of the series whose lines contain `pattern`.
    pub fn sum(&self, pattern: &str) -> f64 {
        let page = self.0.handle().render();
        let series = page.lines().filter(|line| !line.starts_with('#') && line.contains(pattern));
        let values = series.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap());
        values.reduce(|a, b| a + b).unwrap_or_else(|| panic!("no {pattern} in\n{page}"))
    }
}

fn label(name: &str, is_on_all_series: bool) -> ModelLabel {
    ModelLabel { name: name.into(), is_on_all_series }
}

fn meter(tenant: &str, model: &ModelLabel) -> RequestMeter {
    RequestMeter::start(tenant.into(), Some(model.clone()), None, Instant::now())
}

fn waited(seconds: u64) -> Stat {
    Stat::QueueTime(TenantId::default(), Duration::from_secs(seconds))
}

#[test]
fn every_metric_starts_at_zero() {
    let scraper = Scraper::new();
    let page = scraper.0.handle().render();
    let histograms = catalog::HISTOGRAMS.map(|(name, help, _)| (name, help));
    for (name, help) in catalog::GAUGES.into_iter().chain(catalog::COUNTERS).chain(histograms) {
        assert!(page.contains(&format!("# HELP {name} {help}")), "{name}");
        assert_eq!(scraper.sum(name), 0.0);
    }
    assert_eq!(page.matches(" histogram\n").count(), histograms.len());
}

#[test]
fn the_manual_lists_every_metric_with_its_type_and_no_other() {
    let page = Scraper::new().0.handle().render();
    let served = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    let listed = include_str!("../../../../docs/metrics.md").lines().filter_map(|row| {
        let mut cells = row.strip_prefix("| `")?.split(" | ");
        let name = cells.next()?.split(['{', '`']).next()?;
        name.starts_with("slabserve_").then_some((name, cells.next()?))
    });
    assert_eq!(BTreeSet::from_iter(listed), BTreeSet::from_iter(served));
}

#[test]
fn kernel_fallbacks_add_up_over_loads() {
    let scraper = Scraper::new();
    let _attached = scraper.attach();
    [2, 0, 1].into_iter().for_each(record_kernel_fallbacks);
    assert_eq!(scraper.sum("slabserve_kernel_fallbacks_total"), 3.0);
}

#[test]
fn engine_readings_reach_the_page() {
    let scraper = Scraper::new();
    let _attached = scraper.attach();
    let blocks = SchedulerStats {
        active_blocks: 2,
        cached_blocks: 1,
        free_blocks: 5,
        ..SchedulerStats::default()
    };
    let log = EngineMeter::logger(label("readings", false));
    log(Stat::Scheduler(SchedulerStats { preemptions: 3, ..blocks }));
    log(Stat::Scheduler(SchedulerStats { preemptions: 4, ..blocks }));
    log(Stat::Step { tokens: 3 });
    log(waited(2));

    assert_eq!(scraper.sum(r#"slabserve_kv_slab_blocks{state="free"}"#), 5.0);
    assert_eq!(scraper.sum("slabserve_kv_slab_occupancy_ratio"), 0.25);
    assert_eq!(scraper.sum("slabserve_preemptions_total"), 4.0);
    assert_eq!(scraper.sum(r#"slabserve_step_tokens_bucket{le="2"}"#), 0.0);
    assert_eq!(scraper.sum(r#"slabserve_step_tokens_bucket{le="4"}"#), 1.0);
    assert_eq!(scraper.sum(r#"queue_seconds_sum{tenant="default",model="readings"}"#), 2.0);
}

#[test]
fn slots_and_cache_totals_reach_the_page() {
    let scraper = Scraper::new();
    let _attached = scraper.attach();
    let slots = SchedulerStats {
        active_slots: 1,
        cached_slots: 2,
        free_slots: 3,
        ..SchedulerStats::default()
    };
    let log = EngineMeter::logger(label("slots", false));
    log(Stat::Scheduler(SchedulerStats { unsnapshotted_tokens: 7, ..slots }));
    log(Stat::Scheduler(SchedulerStats { unsnapshotted_tokens: 7, ..slots }));
    for cached_tokens in [30, 10] {
        let usage = Usage { cached_tokens, ..Default::default() };
        meter("a", &label("slots", false)).started(usage);
    }

    let gauge = |state| scraper.sum(&format!(r#"slabserve_state_slots{{state="{state}"}}"#));
    assert_eq!(["active", "cached", "free"].map(gauge), [1.0, 2.0, 3.0]);
    assert_eq!(scraper.sum("slabserve_prefix_cache_hit_tokens_total"), 40.0);
    assert_eq!(scraper.sum("slabserve_prefix_cache_uncheckpointed_tokens_total"), 7.0);
}

#[test]
fn other_servers_names_sum_over_tenants_and_take_the_fuller_pool() {
    let scraper = Scraper::new();
    let _attached = scraper.attach();
    let slots =
        SchedulerStats { active_slots: 3, free_slots: 1, waiting: 7, ..SchedulerStats::default() };
    let model = label("m\"", false);
    let log = EngineMeter::logger(model.clone());
    log(Stat::Scheduler(SchedulerStats { active_blocks: 1, free_blocks: 9, ..slots }));
    log(waited(2));
    for tenant in ["a", "b} 9\""] {
        let usage = Usage { prompt_tokens: 5, ..Default::default() };
        meter(tenant, &model).accepted(usage);
    }

    let page = scraper.0.handle().render();
    let [vllm, llama] = [compat::Peer::Vllm, compat::Peer::Llamacpp]
        .map(|it| compat::aliases(it, &page, &[model.clone()].into()));
    let expected = [
        r#"vllm:kv_cache_usage_perc{model_name="m\""} 0.75"#,
        r#"vllm:num_requests_waiting{model_name="m\""} 7"#,
        r#"vllm:prompt_tokens_total{model_name="m\""} 10"#,
        r#"vllm:request_queue_time_seconds_bucket{model_name="m\"",le="2.5"} 1"#,
        r#"vllm:request_queue_time_seconds_sum{model_name="m\""} 2"#,
        r#"vllm:e2e_request_latency_seconds_bucket{model_name="m\"",le="+Inf"} 2"#,
        "llamacpp:requests_deferred 7",
        "llamacpp:prompt_tokens_seconds 0",
    ];
    for line in expected {
        assert!(vllm.lines().chain(llama.lines()).any(|it| it == line), "{line} in\n{vllm}{llama}");
    }
}

#[test]
fn summing_over_tenants_hides_any_name_and_keeps_every_metric() {
    let scraper = Scraper::new();
    let _attached = scraper.attach();
    for tenant in ["acme", "acme\",tenant=\"x} 9", "acme\\", "\\\"acme"] {
        let mut meter = meter(tenant, &label("tiny", false));
        meter.accepted(Usage { prompt_tokens: 5, ..Default::default() });
        meter.completed();
    }
    let page = scraper.0.handle().render();
    let summed = sum_over_tenants(&page);
    assert!(!summed.contains("acme") && !summed.contains("tenant"), "{summed}");
    let others = page.lines().filter(|line| !line.contains("tenant="));
    let sums = [
        "slabserve_prompt_tokens_total 20",
        r#"slabserve_requests_total{outcome="completed"} 4"#,
        r#"slabserve_request_duration_seconds_count{model="tiny"} 4"#,
    ];
    for line in others.chain(sums) {
        assert!(summed.lines().any(|it| it == line), "{line} in\n{summed}");
    }
}

#[test]
fn only_an_accepted_request_logs_its_end_and_a_failure_gives_a_reason_without_text() {
    use crate::request::Failure;

    let (scraper, file) = (Scraper::new(), tempfile::NamedTempFile::new().unwrap());
    let _attached = scraper.attach();
    // With only one subscriber, tracing lets another test's thread turn a line off for all.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let log = tracing_subscriber::fmt().json().flatten_event(true);
    let _log = tracing::subscriber::set_default(log.with_writer(file.reopen().unwrap()).finish());
    let origin = Origin::of(&axum::http::HeaderMap::new());
    let start = || RequestMeter::start("a".into(), None, Some(origin.clone()), Instant::now());
    start().failed(&Failure::QueueFull { limit: 1 });
    drop(start());
    let overdue = Failure::Unavailable("waited (--queue-seconds)".into());
    for failure in [overdue, Failure::invalid("grammar.private", "private")] {
        let mut meter = start();
        meter.accepted(Usage::default());
        meter.failed(&failure);
    }

    let log = std::fs::read_to_string(&file).unwrap();
    let reason = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["reason"].take();
    assert_eq!(
        Vec::from_iter(log.lines().map(reason)),
        ["waited (--queue-seconds)", "invalid grammar"]
    );
    assert!(!log.contains("private"), "{log}");
    let count = |outcome| scraper.sum(&format!(r#"outcome="{outcome}""#));
    assert_eq!(["rejected", "cancelled", "failed"].map(count), [1.0, 1.0, 2.0]);
}

#[test]
fn two_versions_of_a_model_add_up_and_one_that_is_unloaded_leaves_only_its_counts() {
    let scraper = Scraper::new();
    let _attached = scraper.attach();
    let [old, new, other] = ["x", "x", "y"].map(|name| EngineMeter::logger(label(name, true)));
    for (log, active_blocks) in [(&new, 1), (&old, 3), (&other, 7)] {
        let free_blocks = 10 - active_blocks;
        let stats = SchedulerStats { running: 1, preemptions: 2, ..SchedulerStats::default() };
        log(Stat::Scheduler(SchedulerStats { active_blocks, free_blocks, ..stats }));
    }
    let of_x = || {
        ["requests_running", "preemptions_total", "occupancy_ratio"]
            .map(|name| scraper.sum(&format!(r#"{name}{{model="x"}}"#)))
    };
    assert_eq!(of_x(), [2.0, 4.0, 0.1]);
    let models = [label("x", true), label("y", true)].into();
    let vllm = compat::aliases(compat::Peer::Vllm, &scraper.0.handle().render(), &models);
    for line in [r#"running{model_name="x"} 2"#, r#"usage_perc{model_name="y"} 0.7"#] {
        assert!(vllm.lines().any(|it| it.ends_with(line)), "{line} in\n{vllm}");
    }
    drop(old);
    assert_eq!(of_x(), [1.0, 4.0, 0.1]);
    drop(new);
    assert_eq!(of_x(), [0.0, 4.0, 0.0]);
    assert!(pool_map("x").is_none() && pool_map("y").is_some());
}
