//! A request's metrics, log line and span. None of them contains the request's text.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use metrics::{Counter, Histogram, counter, histogram};
use opentelemetry::trace::{Span, SpanKind, Status, Tracer};
use opentelemetry::{KeyValue, global};

use super::labels::{ModelLabel, with_model};
use super::{Origin, catalog, observe, refusals};
use crate::request::{Failure, Usage};

/// Reports its request exactly once, when dropped: as cancelled, unless another outcome was
/// recorded.
pub struct RequestMeter {
    tenant: Arc<str>,
    /// A call that is refused before it is parsed has none.
    model: Option<ModelLabel>,
    origin: Option<Origin>,
    arrived: Instant,
    accepted: bool,
    usage: Usage,
    first_token: Option<Duration>,
    last_token: Option<Instant>,
    outcome: Outcome,
    /// Why the request failed.
    reason: Option<String>,
    // These handles are looked up once, because they are used for every token.
    generated_tokens: Counter,
    inter_token_time: Histogram,
}

impl RequestMeter {
    pub fn start(
        tenant: Arc<str>,
        model: Option<ModelLabel>,
        origin: Option<Origin>,
        arrived: Instant,
    ) -> Self {
        Self {
            generated_tokens: token_counter(catalog::GENERATED_TOKENS, &tenant, model.as_ref()),
            inter_token_time: Histogram::noop(),
            tenant,
            model,
            origin,
            arrived,
            accepted: false,
            usage: Usage::default(),
            first_token: None,
            last_token: None,
            outcome: Outcome::Cancelled,
            reason: None,
        }
    }

    pub fn accepted(&mut self, usage: Usage) {
        (self.accepted, self.usage) = (true, usage);
        let prompt_tokens =
            token_counter(catalog::PROMPT_TOKENS, &self.tenant, self.model.as_ref());
        prompt_tokens.increment(usage.prompt_tokens as u64);
        self.inter_token_time = self.latency(catalog::INTER_TOKEN_TIME);
    }

    /// Counts prefix cache hits from `usage`, as prompt tokens are, so that the hit rate stays
    /// correct when several choices read one prompt.
    pub fn started(&mut self, usage: Usage) {
        self.usage = usage;
        counter!(catalog::CACHE_HIT_TOKENS, with_model(&[], self.model.as_ref()))
            .increment(usage.cached_tokens as u64);
    }

    /// Records a generated token, which `usage` already includes.
    pub fn token(&mut self, usage: Usage) {
        let now = Instant::now();
        self.usage = usage;
        self.generated_tokens.increment(1);
        match self.last_token.replace(now) {
            Some(last) => observe(&self.inter_token_time, (now - last).as_secs_f64()),
            None => {
                let waited = *self.first_token.insert(now - self.arrived);
                observe(&self.latency(catalog::FIRST_TOKEN_TIME), waited.as_secs_f64());
            }
        }
    }

    /// Records tokens that were generated for a client that never took them.
    pub fn unread(&mut self, tokens: usize) {
        self.usage.completion_tokens += tokens;
        self.generated_tokens.increment(tokens as u64);
    }

    pub fn completed(mut self) {
        self.outcome = Outcome::Completed;
    }

    pub fn failed(mut self, failure: &Failure) {
        self.reason = Some(refusals::reason(failure));
        self.outcome = match failure {
            _ if self.accepted => Outcome::Failed,
            Failure::Internal(_) => Outcome::Failed,
            Failure::Invalid { .. } => Outcome::Invalid,
            _ => Outcome::Rejected,
        };
    }

    fn latency(&self, name: &'static str) -> Histogram {
        let labels = self.model.as_ref().map(|model| model.of_latency(&self.tenant));
        labels.map_or_else(Histogram::noop, |labels| histogram!(name, labels))
    }

    fn log(&self, origin: &Origin, took: Duration) {
        tracing::info!(
            request_id = &*origin.request_id,
            tenant = &*self.tenant,
            model = self.model.as_ref().map(|model| &*model.name),
            outcome = self.outcome.name(),
            reason = self.reason.as_deref(),
            prompt_tokens = self.usage.prompt_tokens,
            cached_tokens = self.usage.cached_tokens,
            completion_tokens = self.usage.completion_tokens,
            first_token_ms = self.first_token.map(|waited| waited.as_millis() as u64),
            total_ms = took.as_millis() as u64,
            "request ended"
        );
    }

    fn trace(&self, origin: &Origin, took: Duration) {
        let (tracer, began) = (global::tracer("slabserve"), SystemTime::now() - took);
        let builder = tracer.span_builder("generate").with_kind(SpanKind::Server);
        let mut span = builder.with_start_time(began).start_with_context(&tracer, &origin.parent);
        span.set_attributes([
            KeyValue::new("slabserve.request_id", origin.request_id.clone()),
            KeyValue::new("slabserve.tenant", self.tenant.clone()),
            KeyValue::new("slabserve.outcome", self.outcome.name()),
            KeyValue::new("slabserve.cached_tokens", self.usage.cached_tokens as i64),
            KeyValue::new("gen_ai.usage.input_tokens", self.usage.prompt_tokens as i64),
            KeyValue::new("gen_ai.usage.output_tokens", self.usage.completion_tokens as i64),
        ]);
        if let Some(model) = &self.model {
            span.set_attribute(KeyValue::new("gen_ai.response.model", model.name.clone()));
        }
        if let Some(waited) = self.first_token {
            span.add_event_with_timestamp("first token", began + waited, Vec::new());
        }
        if self.outcome == Outcome::Failed {
            span.set_status(Status::error("the reply broke off"));
        }
    }
}

impl Drop for RequestMeter {
    fn drop(&mut self) {
        let took = self.arrived.elapsed();
        self.outcome.counter(&self.tenant, self.model.as_ref()).increment(1);
        if self.accepted {
            observe(&self.latency(catalog::TOTAL_TIME), took.as_secs_f64());
        }
        if let Some(origin) = &self.origin {
            // Refusals can come at any rate, so they have a log of their own that bounds it.
            if self.accepted {
                self.log(origin, took);
            }
            self.trace(origin, took);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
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

    fn name(self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::Cancelled => "cancelled",
            Self::Invalid => "invalid",
            Self::Rejected => "rejected",
            Self::Failed => "failed",
        }
    }

    fn counter(self, tenant: &Arc<str>, model: Option<&ModelLabel>) -> Counter {
        let own = [("tenant", tenant.clone()), ("outcome", self.name().into())];
        counter!(catalog::REQUESTS, with_model(&own, model))
    }
}

fn token_counter(name: &'static str, tenant: &Arc<str>, model: Option<&ModelLabel>) -> Counter {
    counter!(name, with_model(&[("tenant", tenant.clone())], model))
}

pub fn register_counters(tenant: &Arc<str>, model: Option<&ModelLabel>) {
    for name in [catalog::PROMPT_TOKENS, catalog::GENERATED_TOKENS] {
        token_counter(name, tenant, model).increment(0);
    }
    for outcome in Outcome::ALL {
        outcome.counter(tenant, model).increment(0);
    }
}
