//! Waits for as long as the hub asks when it answers 429.

use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use reqwest::header::{HeaderMap, RETRY_AFTER};

use super::progress::Progress;
use super::settings::HubSettings;

const MAX_RETRIES: u32 = 5;

/// How often and how long one request has waited.
#[derive(Default)]
pub struct Backoff {
    retries: u32,
    waited: Duration,
}

impl Backoff {
    /// Sleeps before the next attempt, or fails at once if that would pass a limit.
    pub async fn wait(
        &mut self,
        requested: Option<Duration>,
        settings: &HubSettings,
        progress: &Progress,
    ) -> Result<()> {
        // The hub names whole seconds, so the usual pause is added to land inside the next window.
        let pause = settings.retry_delay * 2u32.pow(self.retries);
        let pause = pause.saturating_add(requested.unwrap_or_default());
        self.waited = self.waited.saturating_add(pause);
        let (endpoint, seconds) = (&settings.endpoint, pause.as_secs());
        let advice = if settings.token.is_some() { "" } else { ", or set HF_TOKEN" };
        ensure!(
            self.retries < MAX_RETRIES && self.waited <= settings.max_rate_limit_wait,
            "{endpoint} is limiting the rate of requests. Run again in {seconds} s or more{advice}"
        );
        self.retries += 1;
        progress
            .note(format_args!("{endpoint} is limiting the rate of requests; waiting {seconds} s"));
        tokio::time::sleep(pause).await;
        Ok(())
    }
}

/// The wait that a 429 names, as `RateLimit: "api";r=0;t=55` or else in `Retry-After`.
pub fn requested_wait(headers: &HeaderMap) -> Option<Duration> {
    let policies = headers.get_all("ratelimit").iter().flat_map(|value| value.to_str());
    let until_reset = policies.flat_map(|list| list.split(',')).filter_map(|policy| {
        let number = |key: &str| -> Option<u64> {
            policy.split(';').find_map(|it| it.trim().strip_prefix(key))?.parse().ok()
        };
        // A policy with requests remaining is not the one that refused.
        number("t=").filter(|_| number("r=").is_none_or(|remaining| remaining == 0))
    });
    until_reset.max().map(Duration::from_secs).or_else(|| {
        let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
        let until_date =
            || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
        text.parse().ok().map(Duration::from_secs).or_else(until_date)
    })
}
