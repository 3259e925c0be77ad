//! One tenant's limits on requests and tokens. A per-minute limit allows a burst of one minute's
//! quota.

use std::num::NonZeroU32;
use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::Tenant;
use crate::request::Failure;
use crate::service::usage::utc_date;

const MINUTE: Duration = Duration::from_mins(1);
const SECONDS_A_DAY: i64 = 24 * 60 * 60;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RateLimits {
    pub requests: Option<NonZeroU32>,
    /// The limit on prompt and reply tokens together.
    pub tokens: Option<NonZeroU32>,
}

pub struct Rates {
    pub(super) limits: RateLimits,
    requests: Option<Bucket>,
    tokens: Option<Bucket>,
}

/// What is left under a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allowance {
    pub limit: u64,
    pub remaining: u64,
    /// The time until all of it is there again.
    pub reset: Duration,
}

/// A reply's length is known only afterwards, so a bucket may run into debt.
struct Bucket {
    limit: NonZeroU32,
    /// When all that was used so far will have been replenished.
    earned_at: Mutex<Instant>,
}

impl Tenant {
    /// Counts a request against the limits, or refuses it.
    pub fn admit(&self) -> Result<(), Failure> {
        match self.daily_tokens(Timestamp::now()) {
            Some(Allowance { remaining: 0, reset, .. }) => Err(refusal("tokens_per_day", reset)),
            _ => self.rates.admit(),
        }
    }

    pub fn request_allowance(&self) -> Option<Allowance> {
        self.rates.requests.as_ref().map(Bucket::allowance)
    }

    /// Of the limits by minute and by day, the one that has less left.
    pub fn token_allowance(&self) -> Option<Allowance> {
        let daily = self.daily_tokens(Timestamp::now());
        let both = daily.into_iter().chain(self.rates.tokens.as_ref().map(Bucket::allowance));
        both.min_by_key(|allowance| allowance.remaining)
    }

    pub(super) fn daily_tokens(&self, now: Timestamp) -> Option<Allowance> {
        let limit = self.tokens_per_day?.get();
        let remaining = limit.saturating_sub(self.usage.spent(&self.name, utc_date(now)));
        let to_midnight = SECONDS_A_DAY - now.as_second().rem_euclid(SECONDS_A_DAY);
        let reset = Duration::from_secs(to_midnight as u64 - 1) + Duration::from_nanos(1);
        Some(Allowance { limit, remaining, reset })
    }
}

impl Rates {
    pub fn new(limits: RateLimits) -> Self {
        let bucket = |limit| Bucket { limit, earned_at: Instant::now().into() };
        Self { limits, requests: limits.requests.map(bucket), tokens: limits.tokens.map(bucket) }
    }

    pub(super) fn admit(&self) -> Result<(), Failure> {
        let owed = self.tokens.as_ref().map_or(Duration::ZERO, Bucket::owed);
        if owed >= MINUTE {
            return Err(refusal("tokens_per_minute", owed - MINUTE));
        }
        let taken = self.requests.as_ref().map_or(Ok(()), |bucket| bucket.take(1, MINUTE));
        taken.map_err(|wait| refusal("requests_per_minute", wait))
    }

    pub fn charge(&self, tokens: u64) {
        if let Some(bucket) = &self.tokens {
            _ = bucket.take(tokens, Duration::MAX);
        }
    }
}

impl Bucket {
    /// Takes `count`, unless more than `most` would then be owed. The error is the time to wait.
    fn take(&self, count: u64, most: Duration) -> Result<(), Duration> {
        let mut earned_at = self.earned_at.lock().expect("nothing panics under this lock");
        let now = Instant::now();
        let cost = MINUTE.saturating_mul(count.try_into().unwrap_or(u32::MAX)) / self.limit.get();
        let owed = earned_at.saturating_duration_since(now) + cost;
        if owed > most {
            return Err(owed - most);
        }
        *earned_at = now + owed;
        Ok(())
    }

    fn owed(&self) -> Duration {
        let earned_at = self.earned_at.lock().expect("nothing panics under this lock");
        earned_at.saturating_duration_since(Instant::now())
    }

    fn allowance(&self) -> Allowance {
        let (limit, reset) = (self.limit.get(), self.owed());
        let remaining =
            MINUTE.saturating_sub(reset).as_nanos() * u128::from(limit) / MINUTE.as_nanos();
        Allowance { limit: limit.into(), remaining: remaining as u64, reset }
    }
}

fn refusal(setting: &'static str, retry_after: Duration) -> Failure {
    Failure::RateLimited { setting, retry_after }
}
