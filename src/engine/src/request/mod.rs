//! What callers hand the engine, and what they get back. It is all token ids, and never text.

mod engine;
mod failure;
mod json;
mod logits_processors;
mod sampling;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

pub use engine::{Engine, Limits, Logprobs, Token, TokenEvent, TokenStream};
pub use failure::Failure;
pub use json::{Whole, check_value_count, in_plain_words, optional_whole};
pub use logits_processors::{Breakers, Grammar, GrammarState, LogitsProcessors};
pub use sampling::{
    Biases, Dry, Filters, Mirostat, Penalties, Piece, Pieces, Sampling, SamplingOptions,
};
pub use slabserve_core::{
    AdapterId, Grid, Image, PatchGeometry, PoolingParams, Task, TenantId, TokenId,
};
pub use slabserve_scheduler::{ServiceClass, Share};

/// One validated generation or text to pool, from any API or the command line.
#[derive(Clone)]
pub struct Request {
    pub tenant: TenantId,
    pub share: Share,
    pub class: ServiceClass,
    /// Orders the tenant's own waiting requests: the lowest goes first.
    pub priority: i32,
    /// Only requests with the same scope share cached prompts. It depends on the key and on
    /// `cache_salt`.
    pub cache_scope: [u8; 32],
    /// The LoRA adapter, numbered in the order in which the engine loaded them.
    pub adapter: Option<AdapterId>,
    /// The prompt is not empty, fits [`Limits::max_sequence_tokens`] and is inside the vocabulary.
    pub prompt: Vec<TokenId>,
    /// The images, in prompt order. Empty unless the engine has a [`Limits::geometry`].
    pub images: Vec<ImageInput>,
    /// Lengths of `prompt` after which a later request is likely to differ, and so where a snapshot
    /// of recurrent state is worthwhile. Ascending, above zero and below the whole length.
    pub branch_points: Vec<usize>,
    /// Report the logprobs of the prompt's own tokens. None of it is then taken from the cache.
    pub prompt_logprobs: bool,
    /// Zero computes the prompt and samples nothing.
    pub max_tokens: usize,
    /// Set exactly if the model does not generate. The result is then [`TokenEvent::Pooled`].
    pub pooling: Option<PoolingParams>,
    /// Sampling one of these ends the reply.
    pub stop_tokens: Vec<TokenId>,
    pub sampling: Sampling,
    /// Which of `sampling.choices` this is. Each has its own random stream.
    pub choice: usize,
    pub logits_processors: LogitsProcessors,
}

/// An image, and the tokens of a prompt that stand for it.
#[derive(Clone, Debug)]
pub struct ImageInput {
    pub image: Arc<Image>,
    pub digest: [u8; 32],
    pub tokens: Range<usize>,
    pub grid: Option<Grid>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// The reply reached a stop token, a stop string or the end of its grammar.
    Stop,
    /// The reply reached `max_tokens`, the context length or the size of the KV pool.
    Length,
    /// Like `Stop`, but after one or more complete tool calls.
    ToolCalls,
}

impl FinishReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
        }
    }
}
