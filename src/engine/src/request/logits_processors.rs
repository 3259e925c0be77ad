//! The parts of sampling that depend on how tokens are spelt, in a form that hides the spelling.

use std::sync::Arc;

use super::{Failure, TokenId};

#[derive(Clone, Default)]
pub struct LogitsProcessors {
    /// `logit_bias` by id: ascending, distinct and inside the vocabulary.
    pub biases: Arc<[(TokenId, f32)]>,
    /// DRY's. Without them, nothing ends a run.
    pub breakers: Option<Arc<dyn Breakers>>,
    pub grammar: Option<Arc<dyn Grammar>>,
}

pub trait Breakers: Send + Sync {
    /// Whether a breaker ends within the last of `tokens`.
    fn end(&self, tokens: &[TokenId]) -> bool;
}

/// Already compiled, so that starting it is quick.
pub trait Grammar: Send + Sync {
    fn start(&self) -> Box<dyn GrammarState>;
}

/// One reply's way through a grammar. It runs on the engine's thread, so its work is bounded.
/// An error fails that reply alone.
pub trait GrammarState: Send {
    /// Bit `id % 32` of word `id / 32` is set if token `id` may come next, a stop token included.
    /// Words that are missing at the end count as zero.
    fn allowed(&self) -> Vec<u32>;

    /// Takes an allowed token, and says whether the reply is complete with nothing left to add.
    fn advance(&mut self, token: TokenId) -> Result<bool, Failure>;
}
