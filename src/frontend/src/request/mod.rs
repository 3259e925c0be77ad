//! The words that every part of the daemon shares.

mod chat;
mod engine;
mod event;
mod failure;
mod json;
mod media;
mod options;
mod prompt;
mod sampling;
mod steering;
#[cfg(test)]
mod tests;

pub use chat::{Chat, ChatEnding, Message, Role, Tool, ToolCall, ToolChoice};
pub use engine::{Engine, Limits, Logprobs, Token, TokenEvent, TokenStream};
pub use event::{
    CallDelta, Candidate, Completion, Echo, Ending, Event, Output, Timings, TokenLogprobs, Usage,
};
pub use failure::Failure;
pub use json::{Whole, check_value_count, in_plain_words, optional_whole};
pub use media::{Attachment, Geometry, Grid, MediaKind, MediaSource, Picture, PlacedPicture};
pub use options::{Format, ReplyOptions};
pub use prompt::{Piece, Prompt};
pub use sampling::{Biases, Dry, Filters, Mirostat, Penalties, Pieces, Sampling, SamplingOptions};
pub use slabserve_scheduler::{AdapterId, Share, TenantId, TokenId};
pub use steering::{Breakers, Grammar, GrammarState, Steering};

/// One validated generation, whichever entrance it came by.
#[derive(Clone)]
pub struct Request {
    pub tenant: TenantId,
    pub share: Share,
    /// Orders the tenant's own waiting requests: the lowest goes first.
    pub priority: i32,
    /// Only requests of one scope share cached prompts. It depends on the key and on `cache_salt`.
    pub cache_scope: [u8; 32],
    /// Counted in the order in which the engine loaded them.
    pub adapter: Option<AdapterId>,
    /// Not empty, shorter than [`Limits::max_sequence_tokens`], and inside the vocabulary.
    pub prompt: Vec<TokenId>,
    /// In the order of the prompt. Empty unless the engine has a [`Limits::geometry`].
    pub pictures: Vec<PlacedPicture>,
    /// Lengths of `prompt` after which a later request is likely to differ, and so where recurrent
    /// state is worth saving. Ascending, above zero and below the whole length.
    pub branch_points: Vec<usize>,
    /// Report the logprobs of the prompt's own tokens. None of it is then taken from the cache.
    pub scores_prompt: bool,
    /// Zero computes the prompt and draws nothing.
    pub max_tokens: usize,
    /// Drawing one of these ends the reply.
    pub stop_tokens: Vec<TokenId>,
    pub sampling: Sampling,
    /// Which of `sampling.choices` this is. Each has its own draws.
    pub choice: usize,
    pub steering: Steering,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// A stop token, a stop string or the end of a grammar.
    Stop,
    /// `max_tokens`, the context or the pool.
    Length,
    /// As `Stop`, after one or more complete tool calls.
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
