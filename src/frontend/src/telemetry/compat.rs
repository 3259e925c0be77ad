//! slabserve's metrics under other servers' names, for the dashboards and routers that expect
//! those.
//!
//! They are derived from the rendered page, so they cost the engine nothing and cannot disagree.

use std::fmt::Write;

use super::catalog::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Peer {
    Vllm,
    Llamacpp,
}

/// Where an alias gets its value. Each source is summed over the labels of the slabserve metric.
enum Source {
    Gauge(&'static str),
    Counter(&'static str),
    Histogram(&'static str),
    /// The total of a histogram of seconds, as a counter.
    Seconds(&'static str),
    /// A counter divided by a histogram's total seconds.
    Speed(&'static str, &'static str),
}

use Source::*;

const VLLM: &[(&str, Source)] = &[
    ("vllm:num_requests_running", Gauge(RUNNING)),
    ("vllm:num_requests_waiting", Gauge(WAITING)),
    ("vllm:kv_cache_usage_perc", Gauge(POOL_PRESSURE)),
    ("vllm:prompt_tokens_total", Counter(PROMPT_TOKENS)),
    ("vllm:generation_tokens_total", Counter(GENERATED_TOKENS)),
    ("vllm:prefix_cache_queries_total", Counter(PROMPT_TOKENS)),
    ("vllm:prefix_cache_hits_total", Counter(CACHE_HIT_TOKENS)),
    ("vllm:num_preemptions_total", Counter(PREEMPTIONS)),
    ("vllm:time_to_first_token_seconds", Histogram(FIRST_TOKEN_TIME)),
    ("vllm:inter_token_latency_seconds", Histogram(INTER_TOKEN_TIME)),
    ("vllm:request_queue_time_seconds", Histogram(QUEUE_TIME)),
    ("vllm:e2e_request_latency_seconds", Histogram(TOTAL_TIME)),
    ("vllm:iteration_tokens_total", Histogram(STEP_TOKENS)),
];

const LLAMACPP: &[(&str, Source)] = &[
    ("llamacpp:requests_processing", Gauge(RUNNING)),
    ("llamacpp:requests_deferred", Gauge(WAITING)),
    ("llamacpp:prompt_tokens_total", Counter(PROMPT_TOKENS)),
    ("llamacpp:prompt_seconds_total", Seconds(FIRST_TOKEN_TIME)),
    ("llamacpp:prompt_tokens_seconds", Speed(PROMPT_TOKENS, FIRST_TOKEN_TIME)),
    ("llamacpp:tokens_predicted_total", Counter(GENERATED_TOKENS)),
    ("llamacpp:tokens_predicted_seconds_total", Seconds(INTER_TOKEN_TIME)),
    ("llamacpp:predicted_tokens_seconds", Speed(GENERATED_TOKENS, INTER_TOKEN_TIME)),
    ("llamacpp:n_decode_total", Counter(STEPS)),
];

/// Returns the alias series to append to the rendered metrics `page`.
pub fn aliases(peer: Peer, page: &str, model_name: &str) -> String {
    let escaped = model_name.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let (table, label) = match peer {
        Peer::Vllm => (VLLM, Some(format!("model_name=\"{escaped}\""))),
        Peer::Llamacpp => (LLAMACPP, None),
    };
    let sum = |name: &str| series(page, name).fold(0.0, |sum, (_, value)| sum + value);
    let seconds = |name: &str| sum(&format!("{name}_sum"));
    let mut lines = String::new();
    for (alias, source) in table {
        let plain = |value| vec![("", "", value)];
        let (kind, ours, samples) = match *source {
            Gauge(name) => ("gauge", name, plain(sum(name))),
            Counter(name) => ("counter", name, plain(sum(name))),
            Seconds(name) => ("counter", name, plain(seconds(name))),
            Speed(name, time) => ("gauge", name, plain(per_second(sum(name), seconds(time)))),
            Histogram(name) => ("histogram", name, histogram(page, name)),
        };
        _ = writeln!(lines, "# HELP {alias} From {ours}.\n# TYPE {alias} {kind}");
        for (suffix, bound, value) in samples {
            let labels = label.as_deref().into_iter().chain((!bound.is_empty()).then_some(bound));
            let labels = Vec::from_iter(labels).join(",");
            let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
            _ = writeln!(lines, "{alias}{suffix}{labels} {value}");
        }
    }
    lines
}

fn per_second(count: f64, seconds: f64) -> f64 {
    if seconds > 0.0 { count / seconds } else { 0.0 }
}

fn histogram<'a>(page: &'a str, name: &str) -> Vec<(&'static str, &'a str, f64)> {
    let mut samples = Vec::new();
    for suffix in ["_bucket", "_sum", "_count"] {
        let name = format!("{name}{suffix}");
        samples.extend(series(page, &name).map(|(bound, value)| (suffix, bound, value)));
    }
    samples
}

/// Returns the labels and value of each series of the metric `name`.
fn series<'a>(page: &'a str, name: &str) -> impl Iterator<Item = (&'a str, f64)> {
    page.lines().filter_map(move |line| {
        let (labels, value) = line.strip_prefix(name)?.rsplit_once(' ')?;
        let inside = || labels.strip_prefix('{')?.strip_suffix('}');
        Some((if labels.is_empty() { labels } else { inside()? }, value.parse().ok()?))
    })
}
