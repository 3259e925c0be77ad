//! slabserve's metrics under other servers' names, for the dashboards and routers that expect
//! those.
//!
//! They are derived from the rendered page, so they cost the engine nothing and cannot disagree.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::ModelLabel;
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
pub fn aliases(peer: Peer, page: &str, models: &BTreeSet<ModelLabel>) -> String {
    let (table, scopes) = match peer {
        Peer::Vllm => (VLLM, models.iter().map(|model| Scope::of_model(page, model)).collect()),
        Peer::Llamacpp => (LLAMACPP, vec![Scope { page, label: None, filter: String::new() }]),
    };
    let mut lines = String::new();
    for (alias, source) in table {
        let (kind, ours) = match *source {
            Gauge(name) | Speed(name, _) => ("gauge", name),
            Counter(name) | Seconds(name) => ("counter", name),
            Histogram(name) => ("histogram", name),
        };
        _ = writeln!(lines, "# HELP {alias} From {ours}.\n# TYPE {alias} {kind}");
        for scope in &scopes {
            for (suffix, bound, value) in scope.samples(source) {
                let labels =
                    Vec::from_iter(scope.label.as_deref().into_iter().chain(bound)).join(",");
                let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
                _ = writeln!(lines, "{alias}{suffix}{labels} {value}");
            }
        }
    }
    lines
}

/// The series that add up to one series of each alias.
struct Scope<'a> {
    page: &'a str,
    /// The alias's own label.
    label: Option<String>,
    /// What the labels of slabserve's series must contain.
    filter: String,
}

/// The suffix of a series' name, its `le` label if it is a bucket, and its value.
type Sample<'a> = (&'static str, Option<&'a str>, f64);

impl<'a> Scope<'a> {
    fn of_model(page: &'a str, model: &ModelLabel) -> Self {
        let escaped = model.name.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let filter = model.is_on_all_series.then(|| format!("model=\"{escaped}\""));
        let label = Some(format!("model_name=\"{escaped}\""));
        Self { page, label, filter: filter.unwrap_or_default() }
    }

    fn samples(&self, source: &Source) -> Vec<Sample<'a>> {
        let seconds = |name: &str| self.sum(&format!("{name}_sum"));
        let value = match *source {
            Gauge(name) | Counter(name) => self.sum(name),
            Seconds(name) => seconds(name),
            Speed(name, time) if seconds(time) > 0.0 => self.sum(name) / seconds(time),
            Speed(..) => 0.0,
            Histogram(name) => return self.histogram(name),
        };
        vec![("", None, value)]
    }

    fn histogram(&self, name: &str) -> Vec<Sample<'a>> {
        let mut samples: Vec<Sample> = Vec::new();
        for (labels, count) in self.series(&format!("{name}_bucket")) {
            let bound = labels.rfind("le=\"").map(|at| &labels[at..]);
            match samples.iter_mut().find(|sample| sample.1 == bound) {
                Some(sample) => sample.2 += count,
                None => samples.push(("_bucket", bound, count)),
            }
        }
        samples.extend(["_sum", "_count"].map(|it| (it, None, self.sum(&format!("{name}{it}")))));
        samples
    }

    fn sum(&self, name: &str) -> f64 {
        self.series(name).fold(0.0, |sum, (_, value)| sum + value)
    }

    /// Returns the labels and value of each series of the metric `name`.
    fn series(&self, name: &str) -> impl Iterator<Item = (&'a str, f64)> {
        self.page.lines().filter_map(move |line| {
            let (labels, value) = line.strip_prefix(name)?.rsplit_once(' ')?;
            let inside = || labels.strip_prefix('{')?.strip_suffix('}');
            let labels = if labels.is_empty() { labels } else { inside()? };
            labels.contains(&self.filter).then_some((labels, value.parse().ok()?))
        })
    }
}
