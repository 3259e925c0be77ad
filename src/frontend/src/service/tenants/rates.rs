//! One tenant's per-minute rate limits. Each allows a burst of one minute's quota.

use std::num::NonZeroU32;
use std::sync::Mutex;
use std::time::Duration;

use governor::clock::Clock;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::time::Instant;

use crate::request::Failure;

const MINUTE: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RateLimits {
    pub requests: Option<NonZeroU32>,
    /// The limit on prompt and reply tokens together.
    pub tokens: Option<NonZeroU32>,
}

pub struct Rates {
    pub(super) limits: RateLimits,
    requests: Option<DefaultDirectRateLimiter>,
    /// When the tokens used so far will have been replenished. A reply's length is known only
    /// afterwards, so this may run into debt, which the `governor` crate cannot.
    tokens_earned_at: Mutex<Instant>,
}

impl Rates {
    pub fn new(limits: RateLimits) -> Self {
        let requests = limits.requests.map(|limit| RateLimiter::direct(Quota::per_minute(limit)));
        Self { limits, requests, tokens_earned_at: Instant::now().into() }
    }

    /// Counts a request against the rate limits, or refuses it.
    pub fn admit(&self) -> Result<(), Failure> {
        let refusal = |setting, retry_after| Failure::RateLimited { setting, retry_after };
        let owed = self.charge(0);
        if owed >= MINUTE {
            return Err(refusal("tokens_per_minute", owed - MINUTE));
        }
        let Some(limiter) = &self.requests else { return Ok(()) };
        limiter.check().map_err(|denial| {
            refusal("requests_per_minute", denial.wait_time_from(limiter.clock().now()))
        })
    }

    /// Charges `tokens`, and returns the time until all used tokens are replenished.
    pub fn charge(&self, tokens: usize) -> Duration {
        let Some(limit) = self.limits.tokens else { return Duration::ZERO };
        let mut earned_at = self.tokens_earned_at.lock().expect("nothing panics under this lock");
        let now = Instant::now();
        *earned_at = now.max(*earned_at) + MINUTE.mul_f64(tokens as f64 / f64::from(limit.get()));
        *earned_at - now
    }
}
