//! All that the front of the daemon knows about the engine.

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;

use super::{Failure, FinishReason, PatchGeometry, Request, Task, TokenId};

pub trait Engine: Send + Sync {
    fn limits(&self) -> Limits;

    /// Resolves once the request is queued or refused, so that a refusal precedes any streaming.
    /// Dropping the future or the stream cancels the request.
    fn submit(&self, request: Request) -> BoxFuture<'_, Result<TokenStream, Failure>>;

    /// Fails once the engine has died or stopped making progress. Never waits for it.
    fn health(&self) -> Result<(), Failure>;
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// What the model can be asked to do.
    pub tasks: &'static [Task],
    /// The width of the logits, which may exceed the tokenizer's vocabulary.
    pub vocab_size: usize,
    /// Prompt and reply together: the lesser of `--ctx-size` and the pool.
    pub max_sequence_tokens: usize,
    /// The most sequences that run at once.
    pub max_num_seqs: usize,
    /// Set if the model has a vision encoder.
    pub geometry: Option<PatchGeometry>,
}

/// `Started`, tokens, then exactly one `Finished` or `Failed`. A request that fails in the queue
/// never starts. The engine never waits for its reader.
pub type TokenStream = BoxStream<'static, TokenEvent>;

#[derive(Clone, Debug, PartialEq)]
pub enum TokenEvent {
    Started {
        /// How many of the prompt's tokens came from the prefix cache.
        cached_tokens: usize,
        /// For each token of the prompt but the first, under [`Request::prompt_logprobs`].
        scores: Vec<Logprobs>,
    },
    /// A stop token is sent too, followed by `Finished(Stop)`.
    Token(Token),
    Finished(FinishReason),
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub id: TokenId,
    /// Present if the request asked for them.
    pub logprobs: Option<Logprobs>,
}

/// Of the raw logits, before any penalty or filter. May be negative infinity.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub chosen: f32,
    /// Likeliest first.
    pub top: Vec<(TokenId, f32)>,
}
