//! A caller's options for a reply, before any check or default.

use super::{SamplingOptions, ServiceClass, TokenId};

/// How to sample a reply and when to end it.
#[derive(Clone, Debug, Default)]
pub struct ReplyOptions {
    /// The name of an adapter, or of the model itself. Unset, the server's default answers.
    pub model: Option<String>,
    pub sampling: SamplingOptions,
    /// Reports no logprobs even if the server does by default.
    pub without_logprobs: bool,
    /// Starts the reply with an [`Echo`](super::Echo) of the prompt.
    pub echo: bool,
    /// Unset, the reply may run to the server's cap or the end of the context.
    pub max_tokens: Option<usize>,
    /// The reasoning is closed after this many tokens, and the answer follows.
    pub reasoning_budget: Option<usize>,
    /// The answer ends just before the first of these.
    pub stop: Vec<String>,
    /// These tokens end the reply as the model's own stop tokens do, even under `ignore_eos`.
    pub stop_token_ids: Vec<TokenId>,
    pub ignore_eos: bool,
    pub format: Option<Format>,
    /// Requests share cached prompts only if this is equal.
    pub cache_salt: Option<String>,
    /// As in [`Request::priority`](super::Request::priority).
    pub priority: i32,
    /// A background tenant's requests are background work whatever this says.
    pub class: ServiceClass,
}

/// What the answer must look like. It does not constrain the reasoning before it.
#[derive(Clone, Debug, PartialEq)]
pub enum Format {
    JsonObject,
    JsonSchema(serde_json::Value),
    Regex(String),
    Choice(Vec<String>),
    /// GBNF or Lark.
    Grammar(String),
}

impl Format {
    /// The field that a refusal names. An API renames it to the one that its client sent.
    pub const FIELD: &str = "format";
}

/// The class that OpenAI's `service_tier` asks for.
pub fn service_class(service_tier: Option<&str>) -> ServiceClass {
    let is_flex = service_tier.is_some_and(|tier| tier.eq_ignore_ascii_case("flex"));
    if is_flex { ServiceClass::Background } else { ServiceClass::Foreground }
}
