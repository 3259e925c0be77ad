//! What one step computes: the whole seam between the scheduler and the tensors.

use crate::Media;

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

/// A digest of all that must agree, besides tenant and tokens, for sequences to share the cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CacheScope(pub [u8; 32]);

/// The same block of the slab of every layer in one pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId(pub u32);

/// The same slot of every recurrent layer's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SlotId(pub u32);

/// One step. Decode rows come first. Not `Clone`: a plan is committed exactly once.
///
/// A slot that one row writes is read and written by no other, and a block that one row writes is
/// written by no other.
#[derive(Debug)]
#[must_use]
pub struct Plan {
    /// To run before the forward pass, all at once: no copy's source is another's target.
    pub copies: Vec<BlockCopy>,
    pub rows: Vec<Row>,
}

impl Plan {
    pub fn token_count(&self) -> usize {
        self.rows.iter().map(|row| row.input.token_count()).sum()
    }

    pub fn sampling_rows(&self) -> impl Iterator<Item = &Row> {
        self.rows.iter().filter(|row| row.samples)
    }

    pub fn has_drafts(&self) -> bool {
        self.rows.iter().any(|row| !row.input.draft().is_empty())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockCopy {
    pub pool: usize,
    pub from: BlockId,
    pub to: BlockId,
}

/// One sequence's share of a step. Decode is a row of one token, a prefill chunk a longer one.
#[derive(Debug)]
pub struct Row {
    pub seq: SeqId,
    /// The position of the row's first token: how many tokens are already computed.
    pub start: usize,
    pub input: Input,
    /// Whether the row reaches the end of its sequence, so that a token is drawn after it.
    pub samples: bool,
    /// One for each pool.
    pub tables: Vec<BlockTable>,
    /// `Some` exactly if the model has recurrent layers.
    pub state: Option<StateMove>,
    /// All of the sequence's. The spans that the row reads are encoded.
    pub media: Media,
    pub variant: Variant,
}

/// The form of the model that computes a sequence. Two forms share nothing in the cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Variant {
    pub adapter: Option<AdapterId>,
    /// It has outgrown the model's [short context](crate::ModelInfo::short_context).
    pub is_long: bool,
}

/// An index into the adapters that the model was loaded with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AdapterId(pub usize);

/// Covers the first key that the row's first query sees, and on to the row's end but no further.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BlockTable {
    /// The index of `blocks[0]` in the sequence. Earlier blocks have left the window.
    pub first: usize,
    pub blocks: Vec<BlockId>,
    /// In an anchored pool, the sequence's first block once `blocks` no longer begins with it.
    pub sink_block: Option<BlockId>,
}

impl BlockTable {
    /// The sequence's block number `index`.
    pub fn block_mut(&mut self, index: usize) -> &mut BlockId {
        match &mut self.sink_block {
            Some(sink_block) if index == 0 => sink_block,
            _ => &mut self.blocks[index - self.first],
        }
    }
}

/// A row reads `from` and writes `to`. They differ only if `from` is kept as a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateMove {
    /// `None` starts from zeros.
    pub from: Option<SlotId>,
    pub to: SlotId,
    /// A row leaves its draft out of the state, and notes it in the slot. This many of the tokens
    /// noted in `from` were accepted, and come before the row's own.
    pub replayed: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Input {
    Tokens(Vec<TokenId>),
    /// The token that the uncommitted plan draws for this sequence. It is still on the device.
    LastSampled,
    /// The newest token, then guesses at those that follow. A token may be drawn after each.
    Drafted(Vec<TokenId>),
}

impl Input {
    pub fn token_count(&self) -> usize {
        match self {
            Self::Tokens(tokens) | Self::Drafted(tokens) => tokens.len(),
            Self::LastSampled => 1,
        }
    }

    /// The tokens at its end that are only guesses.
    pub fn draft(&self) -> &[TokenId] {
        if let Self::Drafted(tokens) = self { &tokens[1..] } else { &[] }
    }
}

/// What came of a draw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Token(TokenId),
    /// A token that ends the sequence.
    Stop(TokenId),
    /// The row's logits were not finite, so nothing that it computed can be trusted.
    Failed,
}

impl Row {
    /// Whether `outcome`, of the row's draw number `index`, is the draft's token there. Only then
    /// does the row have a further draw, so a draft never changes a reply.
    pub fn accepts(&self, index: usize, outcome: Outcome) -> bool {
        self.input
            .draft()
            .get(index)
            .is_some_and(|&draft_token| outcome == Outcome::Token(draft_token))
    }
}
