//! The interface between the front end and the engine.

use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use slabserve_core::ModelInfo;
use slabserve_scheduler::SchedulerConfig;

use super::{Failure, FinishReason, PatchGeometry, Request, Task, TokenId};

pub trait Engine: Send + Sync {
    fn limits(&self) -> Limits;

    /// Resolves once all the requests are queued or all are refused, so that a refusal precedes any
    /// streaming. Dropping the future cancels them all, and dropping a stream cancels its request.
    fn submit_all(
        &self,
        requests: Vec<Request>,
    ) -> BoxFuture<'_, Result<Vec<TokenStream>, Failure>>;

    fn submit(&self, request: Request) -> BoxFuture<'_, Result<TokenStream, Failure>> {
        Box::pin(async { Ok(self.submit_all(vec![request]).await?.remove(0)) })
    }

    /// Fails once the engine has died or stopped making progress. Never waits for it.
    fn health(&self) -> Result<(), Failure>;
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// What the model can be asked to do.
    pub tasks: &'static [Task],
    /// The width of the logits, which may exceed the tokenizer's vocabulary.
    pub vocab_size: usize,
    /// How many values [`TokenEvent::Pooled`] has.
    pub pooled_size: usize,
    /// The limit on prompt and reply together: the lesser of `--ctx-size` and the KV pool's size.
    pub max_sequence_tokens: usize,
    /// The most sequences that run at once.
    pub max_num_seqs: usize,
    /// The most requests that may wait.
    pub max_queue: usize,
    /// How long a request may wait for its first step.
    pub queue_timeout: Duration,
    /// Set if the model has a vision encoder.
    pub geometry: Option<PatchGeometry>,
}

impl Limits {
    pub(crate) fn new(
        model: &ModelInfo,
        scheduler: &SchedulerConfig,
        queue_timeout: Duration,
    ) -> Self {
        Self {
            tasks: model.tasks,
            vocab_size: model.vocab_size,
            pooled_size: model.pooled_size,
            max_sequence_tokens: scheduler.longest_sequence(),
            max_num_seqs: scheduler.max_num_seqs(),
            max_queue: scheduler.max_waiting,
            queue_timeout,
            geometry: model.vision.map(|vision| vision.geometry),
        }
    }
}

/// A request's events: `Started`, tokens, then exactly one `Finished` or `Failed`. A request that
/// fails in the queue never starts. The engine never waits for its reader.
pub type TokenStream = BoxStream<'static, TokenEvent>;

#[derive(Clone, Debug, PartialEq)]
pub enum TokenEvent {
    Started {
        /// How many of the prompt's tokens came from the prefix cache.
        cached_tokens: usize,
        /// Logprobs for each token of the prompt but the first, under [`Request::prompt_logprobs`].
        prompt_logprobs: Vec<Logprobs>,
    },
    /// A stop token is sent too, followed by `Finished(Stop)`.
    Token(Token),
    /// What a request with [`Request::pooling`] gets in place of tokens. All values are finite.
    Pooled(Vec<f32>),
    Finished(FinishReason),
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub id: TokenId,
    /// Present if the request asked for logprobs.
    pub logprobs: Option<Logprobs>,
}

/// Logprobs of the raw logits, before any penalty or filter. They may be negative infinity.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub chosen: f32,
    /// The top alternatives, likeliest first.
    pub top: Vec<(TokenId, f32)>,
}
