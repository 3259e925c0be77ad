//! The fields that say when a reply ends, and how it is sent.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::TextOrList;
use crate::http::job::Delivery;
use crate::http::new_id;
use crate::request::{
    Failure, ReplyOptions, SamplingOptions, TokenId, Whole, optional_whole, service_class,
};

const DEFAULT_PING_SECONDS: i32 = 30;

// The length has five fields, not aliases of one, because clients send several of them together.
#[derive(Deserialize, JsonSchema)]
pub struct ReplyFields {
    /// The name of the model or of an adapter. A model with no adapters answers to any name
    model: Option<String>,
    /// The most tokens in a reply, reasoning included; -1 is no limit
    #[serde(default, deserialize_with = "optional_whole")]
    max_completion_tokens: Option<i64>,
    #[serde(default, deserialize_with = "optional_whole")]
    max_output_tokens: Option<i64>,
    #[serde(default, deserialize_with = "optional_whole")]
    max_tokens: Option<i64>,
    #[serde(default, deserialize_with = "optional_whole")]
    n_predict: Option<i64>,
    #[serde(default, deserialize_with = "optional_whole")]
    max_new_tokens: Option<i64>,
    /// The reasoning is closed after this many tokens; -1 is no limit
    #[serde(default, deserialize_with = "optional_whole")]
    reasoning_budget_tokens: Option<i64>,
    #[serde(default, deserialize_with = "optional_whole")]
    thinking_budget_tokens: Option<i64>,
    #[serde(default, deserialize_with = "optional_whole")]
    thinking_token_budget: Option<i64>,
    /// llama-server's name for `n`
    #[serde(default, deserialize_with = "optional_whole")]
    pub n_cmpl: Option<usize>,
    /// The answer ends just before the first of these
    stop: Option<TextOrList<Vec<String>>>,
    /// More strings for `stop`
    pub stop_sequences: Option<Vec<String>>,
    #[schemars(with = "Option<Vec<TokenId>>")]
    stop_token_ids: Option<Vec<Whole<TokenId>>>,
    /// Go on past the model's own stop tokens
    ignore_eos: Option<bool>,
    /// Requests share cached prompts only if this is equal
    cache_salt: Option<String>,
    /// False computes the whole prompt, whatever is cached
    cache_prompt: Option<bool>,
    /// Orders the tenant's own waiting requests: the lowest goes first
    #[serde(default, deserialize_with = "optional_whole")]
    priority: Option<i32>,
    /// "flex" uses only what other requests leave. Any other tier is served as usual
    service_tier: Option<String>,
    stream: Option<bool>,
    /// Seconds of silence before a stream gets a comment; -1 is never [default: 30]
    #[serde(default, deserialize_with = "optional_whole")]
    sse_ping_interval: Option<i32>,
}

impl ReplyFields {
    pub fn options(self, mut sampling: SamplingOptions) -> Result<ReplyOptions, Failure> {
        sampling.n = self.n_cmpl.or(sampling.n);
        // llama-server's clients send `n_probs: 0` for "none".
        let without_logprobs = sampling.n_probs.take_if(|count| *count == 0).is_some();
        let unshared_salt = (self.cache_prompt == Some(false)).then(|| new_id(""));
        Ok(ReplyOptions {
            sampling,
            without_logprobs,
            max_tokens: self.max_tokens()?,
            reasoning_budget: first_limit([
                ("reasoning_budget_tokens", self.reasoning_budget_tokens),
                ("thinking_budget_tokens", self.thinking_budget_tokens),
                ("thinking_token_budget", self.thinking_token_budget),
            ])?,
            stop: [
                match self.stop {
                    None => Vec::new(),
                    Some(TextOrList::Text(stop)) => vec![stop],
                    Some(TextOrList::List(stops)) => stops,
                },
                self.stop_sequences.unwrap_or_default(),
            ]
            .concat(),
            stop_token_ids: self.stop_token_ids.into_iter().flatten().map(|Whole(id)| id).collect(),
            ignore_eos: self.ignore_eos.unwrap_or(false),
            cache_salt: unshared_salt.or(self.cache_salt),
            model: self.model,
            priority: self.priority.unwrap_or(0),
            class: service_class(self.service_tier.as_deref()),
            ..ReplyOptions::default()
        })
    }

    pub fn delivery(&self) -> Result<Delivery, Failure> {
        let ping = match self.sse_ping_interval.unwrap_or(DEFAULT_PING_SECONDS) {
            -1 | 0 => None,
            seconds @ 1.. => Some(Duration::from_secs(seconds.unsigned_abs().into())),
            other => {
                let problem = format!("must be a number of seconds, or -1 for never, not {other}");
                return Err(Failure::invalid("sse_ping_interval", problem));
            }
        };
        Ok(if self.stream == Some(true) { Delivery::Streamed { ping } } else { Delivery::Whole })
    }

    fn max_tokens(&self) -> Result<Option<usize>, Failure> {
        first_limit([
            ("max_completion_tokens", self.max_completion_tokens),
            ("max_output_tokens", self.max_output_tokens),
            ("max_tokens", self.max_tokens),
            ("n_predict", self.n_predict),
            ("max_new_tokens", self.max_new_tokens),
        ])
    }
}

/// Of the spellings of one limit, the first that is set.
pub(super) fn first_limit<const N: usize>(
    spellings: [(&str, Option<i64>); N],
) -> Result<Option<usize>, Failure> {
    match spellings.into_iter().find_map(|(field, limit)| Some((field, limit?))) {
        None | Some((_, -1)) => Ok(None),
        Some((field, limit)) => usize::try_from(limit).map(Some).map_err(|_| {
            Failure::invalid(field, format!("must be 0 or more, or -1 for no limit, not {limit}"))
        }),
    }
}
