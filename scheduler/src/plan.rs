//! What one step computes: the whole seam between the scheduler and the tensors.

/// Tokens in one block of a KV slab.
pub const BLOCK_TOKENS: usize = 16;

/// An index into the model's vocabulary.
pub type TokenId = u32;

/// Names one sequence in every layer of the server. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SeqId(pub u64);

/// Whose account a sequence's work is charged to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TenantId(pub u32);

/// The same block of every attention layer's slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId(pub u32);

/// One step. Decode rows come first. Not `Clone`: a plan is committed exactly once.
#[derive(Debug)]
#[must_use]
pub struct Plan {
    pub rows: Vec<Row>,
}

/// One sequence's share of a step. Decode is a row of one token, a prefill chunk a longer one.
#[derive(Debug)]
pub struct Row {
    pub seq: SeqId,
    /// The position of the row's first token: how many tokens the slab already holds.
    pub start: usize,
    pub input: Input,
    /// Covers positions `0..start + input.token_count()`, and no more.
    pub blocks: Vec<BlockId>,
    /// Whether the row reaches the end of its sequence, so that a token is drawn after it.
    pub samples: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Input {
    Tokens(Vec<TokenId>),
    /// The token that the uncommitted plan draws for this sequence. It is still on the device.
    LastSampled,
}

impl Input {
    pub fn token_count(&self) -> usize {
        match self {
            Self::Tokens(tokens) => tokens.len(),
            Self::LastSampled => 1,
        }
    }
}

/// What came of a row that samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Token(TokenId),
    /// A token that ends the sequence.
    Stop(TokenId),
    /// The row's logits were not finite, so nothing that it computed can be trusted.
    Failed,
}
