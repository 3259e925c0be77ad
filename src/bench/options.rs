//! The flags of `slabserve bench`.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value};

const REQUESTS_PER_CLIENT: usize = 10;

/// Not `Debug`, because it holds the key.
#[derive(Clone, clap::Args)]
pub struct BenchOptions {
    /// The server, with or without /v1
    #[arg(long, default_value = "http://127.0.0.1:8080", value_parser = base_url)]
    pub url: String,

    /// The model to name in requests [default: the first of /v1/models]
    #[arg(long)]
    pub model: Option<String>,

    /// Sent as a bearer token
    #[arg(long, value_name = "KEY")]
    pub api_key: Option<String>,

    /// Closed loop: each client sends its next request when its last one ends
    #[arg(long, value_name = "N", default_value = "16", conflicts_with = "rate")]
    pub clients: NonZeroUsize,

    /// Open loop: Poisson arrivals at this many requests a second, however slow the server is
    #[arg(long, value_parser = positive_number)]
    pub rate: Option<f64>,

    /// Requests in all [default: ten a client; 160 with --rate]
    #[arg(long, value_name = "N")]
    pub requests: Option<NonZeroUsize>,

    /// Tokens in a prompt, after the shared ones
    #[arg(long, value_name = "LOW:HIGH", default_value = "128:896", value_parser = lengths)]
    pub prompt: RangeInclusive<u32>,

    /// Tokens in a reply
    #[arg(long, value_name = "LOW:HIGH", default_value = "64:192", value_parser = lengths)]
    pub reply: RangeInclusive<u32>,

    /// Tokens of a prefix that all prompts share
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub shared: u32,

    /// The ids that prompts are sampled from; all must be in the model's vocabulary
    #[arg(long, value_name = "LOW:HIGH", default_value = "1000:30000", value_parser = span)]
    pub token_ids: RangeInclusive<u32>,

    /// A JSON object whose fields are added to every request, or replace its own. Requests take
    /// turns through a list of them
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = json_objects)]
    pub extra: Arc<[Map<String, Value>]>,

    /// Fixes lengths and arrivals. The ids are new in every run, so that no cache can help
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub seed: u64,

    /// A request that takes longer than this fails
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = seconds)]
    pub timeout: Duration,

    /// Print one line of JSON in place of the table
    #[arg(long)]
    pub json: bool,
}

impl BenchOptions {
    pub(super) fn request_count(&self) -> usize {
        let default = self.clients.get().saturating_mul(REQUESTS_PER_CLIENT);
        self.requests.map_or(default, NonZeroUsize::get)
    }
}

/// The URL up to and including `/v1`.
pub fn base_url(text: &str) -> Result<String, &'static str> {
    if !reqwest::Url::parse(text).is_ok_and(|url| matches!(url.scheme(), "http" | "https")) {
        return Err("expected a URL such as http://127.0.0.1:8080");
    }
    let root = text.trim_end_matches('/');
    Ok(format!("{}/v1", root.strip_suffix("/v1").unwrap_or(root)))
}

fn span(text: &str) -> Result<RangeInclusive<u32>, &'static str> {
    let (low, high) = text.split_once(':').unwrap_or((text, text));
    match (low.parse(), high.parse()) {
        (Ok(low), Ok(high)) if low <= high => Ok(low..=high),
        _ => Err("expected a whole number, or LOW:HIGH with LOW at most HIGH"),
    }
}

fn lengths(text: &str) -> Result<RangeInclusive<u32>, &'static str> {
    Some(span(text)?).filter(|span| *span.start() > 0).ok_or("a length is at least 1")
}

/// The bounds keep every time derived from the number within what a clock can hold.
fn positive_number(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number| (1e-3..=1e9).contains(number));
    number.ok_or("expected a number from 0.001 to 1e9")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    positive_number(text).map(Duration::from_secs_f64)
}

fn json_objects(text: &str) -> Result<Arc<[Map<String, Value>]>, String> {
    let one = serde_json::from_str(text).map(|object| vec![object]);
    let objects = if text.trim_start().starts_with('[') { serde_json::from_str(text) } else { one };
    match objects.map_err(|error| error.to_string())? {
        objects if objects.is_empty() => Err("the list is empty".into()),
        objects => Ok(objects.into()),
    }
}
