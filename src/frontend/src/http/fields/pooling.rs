//! The fields that embedding and reranking share, and their usage.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::request::{Failure, PoolingOptions, Usage, optional_whole, service_class};

#[derive(Deserialize, JsonSchema)]
pub struct PoolingFields {
    /// Unset, it is the first model that can do the task
    #[expect(dead_code, reason = "the registry has read it, and this checks its type")]
    model: Option<String>,
    /// Cut a text that is past the model's limit, in place of refusing it
    truncate: Option<bool>,
    /// Cut each text to this many tokens; -1 is the model's limit
    #[serde(default, deserialize_with = "optional_whole")]
    truncate_prompt_tokens: Option<i64>,
    /// Requests share cached prompts only if this is equal
    cache_salt: Option<String>,
    /// Orders the tenant's own waiting requests: the lowest goes first
    #[serde(default, deserialize_with = "optional_whole")]
    priority: Option<i32>,
    /// "flex" uses only what other requests leave. Any other tier is served as usual
    service_tier: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct PoolingUsage {
    prompt_tokens: usize,
    total_tokens: usize,
}

impl PoolingFields {
    pub fn options(self) -> Result<PoolingOptions, Failure> {
        let truncate_to = match self.truncate_prompt_tokens {
            None => (self.truncate == Some(true)).then_some(usize::MAX),
            Some(-1) => Some(usize::MAX),
            Some(tokens @ 1..) => Some(tokens as usize),
            Some(other) => {
                let problem = format!("must be -1 or at least 1, not {other}");
                return Err(Failure::invalid("truncate_prompt_tokens", problem));
            }
        };
        Ok(PoolingOptions {
            truncate_to,
            cache_salt: self.cache_salt,
            priority: self.priority.unwrap_or(0),
            class: service_class(self.service_tier.as_deref()),
        })
    }
}

impl From<Usage> for PoolingUsage {
    fn from(usage: Usage) -> Self {
        Self { prompt_tokens: usage.prompt_tokens, total_tokens: usage.total_tokens() }
    }
}
