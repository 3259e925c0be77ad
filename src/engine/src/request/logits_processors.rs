//! Logits processors that depend on token text, in a form that needs no tokenizer.

use std::sync::Arc;

use super::{Failure, TokenId};

#[derive(Clone, Default)]
pub struct LogitsProcessors {
    /// `logit_bias` by id: ascending, distinct and inside the vocabulary.
    pub biases: Arc<[(TokenId, f32)]>,
    /// DRY's sequence breakers. Without them, nothing ends a run.
    pub breakers: Option<Arc<dyn Breakers>>,
    pub grammar: Option<Arc<dyn Grammar>>,
}

pub trait Breakers: Send + Sync {
    /// Whether a breaker ends within the last of `tokens`.
    fn end(&self, tokens: &[TokenId]) -> bool;
}

/// A compiled grammar, which is cheap to start for each reply.
pub trait Grammar: Send + Sync {
    fn start(&self) -> Box<dyn GrammarState>;
}

/// One reply's position in a grammar. It advances on a worker thread. An error
/// fails that reply alone.
pub trait GrammarState: Send {
    /// Bit `id % 32` of word `id / 32` is set if token `id` may come next, a stop token included.
    /// Words that are missing at the end count as zero.
    fn allowed(&self) -> Vec<u32>;

    /// Consumes an allowed token, and returns whether the reply is complete with nothing left to
    /// add.
    fn advance(&mut self, token: TokenId) -> Result<bool, Failure>;
}
