//! The metrics of one request.

use std::time::Instant;

use metrics::{Counter, Histogram, counter, histogram};

use super::{catalog, observe};
use crate::request::Failure;

/// Counts its request exactly once, when dropped: as cancelled, unless it was told otherwise.
pub struct RequestMeter {
    tenant: &'static str,
    arrived: Instant,
    accepted: bool,
    last_token: Option<Instant>,
    outcome: Outcome,
    // Looked up once, because they are used for every token.
    generated_tokens: Counter,
    inter_token_time: Histogram,
}

impl RequestMeter {
    pub fn start(tenant: &'static str) -> Self {
        Self {
            tenant,
            arrived: Instant::now(),
            accepted: false,
            last_token: None,
            outcome: Outcome::Cancelled,
            generated_tokens: counter!(catalog::GENERATED_TOKENS, "tenant" => tenant),
            inter_token_time: histogram!(catalog::INTER_TOKEN_TIME),
        }
    }

    pub fn accepted(&mut self, prompt_tokens: usize) {
        self.accepted = true;
        counter!(catalog::PROMPT_TOKENS, "tenant" => self.tenant).increment(prompt_tokens as u64);
    }

    pub fn token(&mut self) {
        let now = Instant::now();
        self.generated_tokens.increment(1);
        match self.last_token.replace(now) {
            Some(last) => observe(&self.inter_token_time, (now - last).as_secs_f64()),
            None => {
                observe(&histogram!(catalog::FIRST_TOKEN_TIME), (now - self.arrived).as_secs_f64());
            }
        }
    }

    pub fn completed(mut self) {
        self.outcome = Outcome::Completed;
    }

    pub fn failed(mut self, failure: &Failure) {
        self.outcome = match failure {
            _ if self.accepted => Outcome::Failed,
            Failure::Invalid { .. } => Outcome::Invalid,
            Failure::QueueFull { .. } | Failure::Unavailable(_) => Outcome::Rejected,
            Failure::Internal(_) => Outcome::Failed,
        };
    }
}

impl Drop for RequestMeter {
    fn drop(&mut self) {
        self.outcome.counter(self.tenant).increment(1);
        if self.accepted {
            observe(&histogram!(catalog::TOTAL_TIME), self.arrived.elapsed().as_secs_f64());
        }
    }
}

#[derive(Clone, Copy)]
enum Outcome {
    Completed,
    Cancelled,
    Invalid,
    Rejected,
    Failed,
}

impl Outcome {
    const ALL: [Self; 5] =
        [Self::Completed, Self::Cancelled, Self::Invalid, Self::Rejected, Self::Failed];

    fn counter(self, tenant: &'static str) -> Counter {
        let outcome = match self {
            Self::Completed => "completed",
            Self::Cancelled => "cancelled",
            Self::Invalid => "invalid",
            Self::Rejected => "rejected",
            Self::Failed => "failed",
        };
        counter!(catalog::REQUESTS, "tenant" => tenant, "outcome" => outcome)
    }
}

pub(super) fn register_tenant(tenant: &'static str) {
    counter!(catalog::PROMPT_TOKENS, "tenant" => tenant).increment(0);
    counter!(catalog::GENERATED_TOKENS, "tenant" => tenant).increment(0);
    for outcome in Outcome::ALL {
        outcome.counter(tenant).increment(0);
    }
}
