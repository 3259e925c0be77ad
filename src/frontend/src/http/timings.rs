//! llama-server's `timings`.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Serialize;

use crate::request::{Ending, Usage};

#[derive(Serialize, JsonSchema)]
pub struct WireTimings {
    cache_n: usize,
    /// The prompt's tokens that were not cached
    prompt_n: usize,
    /// Includes the wait in the queue
    prompt_ms: f64,
    prompt_per_token_ms: f64,
    prompt_per_second: f64,
    predicted_n: usize,
    predicted_ms: f64,
    predicted_per_token_ms: f64,
    predicted_per_second: f64,
}

impl WireTimings {
    /// Replies run concurrently, so their tokens add up but their times do not.
    pub fn of<'a>(endings: impl IntoIterator<Item = &'a Ending> + Clone) -> Self {
        let each = || endings.clone().into_iter();
        let usage: Usage = each().map(|ending| ending.usage).sum();
        let prompt_ms = longest_ms(each().map(|ending| ending.timings.prompt));
        let predicted_ms = longest_ms(each().map(|ending| ending.timings.reply));
        let prompt_n = usage.prompt_tokens - usage.cached_tokens;
        let predicted_n = usage.completion_tokens;
        Self {
            cache_n: usage.cached_tokens,
            prompt_n,
            prompt_ms,
            prompt_per_token_ms: ratio(prompt_ms, prompt_n as f64),
            prompt_per_second: ratio(prompt_n as f64, prompt_ms / 1e3),
            predicted_n,
            predicted_ms,
            predicted_per_token_ms: ratio(predicted_ms, predicted_n as f64),
            predicted_per_second: ratio(predicted_n as f64, predicted_ms / 1e3),
        }
    }
}

fn longest_ms(times: impl Iterator<Item = Duration>) -> f64 {
    times.max().unwrap_or_default().as_secs_f64() * 1e3
}

/// JSON has no infinity.
fn ratio(amount: f64, per: f64) -> f64 {
    if per == 0.0 { 0.0 } else { amount / per }
}
