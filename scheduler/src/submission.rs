//! The requests that a caller submits, and the progress that the scheduler reports.

use crate::{AdapterId, CacheScope, MediaSpan, PoolingParams, Row, SeqId, TenantId, TokenId};

#[derive(Clone, Debug)]
pub struct Submission {
    pub seq: SeqId,
    pub tenant: TenantId,
    /// The tenant's weight and limits. They replace those of its earlier submissions.
    pub share: Share,
    pub class: ServiceClass,
    /// Orders one tenant's waiting sequences: the lowest goes first.
    pub priority: i32,
    pub prompt: Vec<TokenId>,
    /// The longest reply, cut to the room that the prompt leaves. Zero only computes the prompt.
    pub max_tokens: usize,
    /// Set if the last row is to be pooled. `max_tokens` must then be zero.
    pub pooling: Option<PoolingParams>,
    pub scope: CacheScope,
    /// Token counts after which a later prompt is expected to diverge from this one, such as the
    /// end of the system prompt. They may be in any order, and those out of range are ignored.
    pub branch_points: Vec<usize>,
    /// If set, every position of the prompt is in some row, and none is taken from the cache.
    pub computes_whole_prompt: bool,
    /// The media spans, which must be in order, disjoint and inside the prompt.
    pub media: Vec<MediaSpan>,
    pub adapter: Option<AdapterId>,
}

/// A tenant's weight and limits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    /// Backlogged tenants are served in proportion to this weight, which must be above zero.
    pub weight: f64,
    /// The most sequences that the tenant may run at once. At least 1.
    pub max_running: usize,
    pub max_waiting: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ServiceClass {
    #[default]
    Foreground,
    /// Uses only what foreground work leaves.
    Background,
}

impl Default for Share {
    fn default() -> Self {
        Self { weight: 1.0, max_running: usize::MAX, max_waiting: usize::MAX }
    }
}

/// Why a submission was not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the server is busy and its queue is full (the limit is {limit} waiting requests)")]
    QueueFull { limit: usize },
    #[error("the tenant's queue is full (the limit is {limit} waiting requests)")]
    TenantQueueFull { limit: usize },
    #[error("the prompt has {tokens} tokens, but the limit is {limit}")]
    PromptTooLong { tokens: usize, limit: usize },
    #[error("the prompt has no tokens")]
    EmptyPrompt,
}

/// One sampling result for a sequence: a token, an end, or both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub seq: SeqId,
    pub token: Option<TokenId>,
    pub end: Option<End>,
    /// The prompt tokens that came from the cache when the sequence first ran. It never changes.
    pub cached_tokens: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// The token reported with this end is a stop token.
    Stop,
    /// The reply reached `max_tokens`, or the sequence reached the longest allowed.
    Length,
    /// The sequence's row came back as [`Outcome::Failed`](crate::Outcome::Failed).
    Failed,
}

/// What came of sampling at one position of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Token(TokenId),
    /// A token that ends the sequence.
    Stop(TokenId),
    /// A token after which the sequence is [paused](crate::Scheduler::pause). It ends a draft.
    Paused(TokenId),
    /// The row was planned before its sequence was paused, and could not be sampled.
    Discarded,
    /// The row's logits were not finite, so nothing that it computed can be trusted.
    Failed,
}

impl Outcome {
    /// Whether this outcome, at position `index` of the row's sampling, accepts the draft token
    /// there. Only then does the row have a further outcome, so a draft never changes a reply.
    pub fn accepts_draft(self, row: &Row, index: usize) -> bool {
        row.input.draft().get(index).is_some_and(|&token| self == Self::Token(token))
    }
}
