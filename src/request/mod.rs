//! The words that every part of the daemon shares.

mod engine;
mod event;
mod failure;
mod json;
mod options;
mod prompt;
mod sampling;
#[cfg(test)]
mod tests;

pub use engine::{Engine, Limits, Logprobs, Token, TokenEvent, TokenStream};
pub use event::{Candidate, Completion, Event, Output, TokenLogprobs, Usage};
pub use failure::Failure;
pub use json::{Whole, in_plain_words, optional_whole};
pub use options::{ReplyOptions, SamplingOptions};
pub use prompt::{Message, Prompt, Role};
pub use sampling::Sampling;
pub use slabserve_scheduler::{TenantId, TokenId};

/// One validated generation, whichever entrance it came by.
#[derive(Clone, Debug)]
pub struct Request {
    pub tenant: TenantId,
    /// Only requests of one scope share cached prompts. The SHA-256 of `cache_salt`, or all zeros.
    pub cache_scope: [u8; 32],
    /// Not empty, shorter than [`Limits::max_sequence_tokens`], and inside the vocabulary.
    pub prompt: Vec<TokenId>,
    /// Lengths of `prompt` after which a later request is likely to differ, and so where recurrent
    /// state is worth saving. Ascending, above zero and below the whole length.
    pub branch_points: Vec<usize>,
    /// Zero computes the prompt and draws nothing.
    pub max_tokens: usize,
    /// Drawing one of these ends the reply. Empty under `ignore_eos`.
    pub stop_tokens: Vec<TokenId>,
    pub sampling: Sampling,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// A stop token or a stop string.
    Stop,
    /// `max_tokens`, the context or the pool.
    Length,
}

impl FinishReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
        }
    }
}
