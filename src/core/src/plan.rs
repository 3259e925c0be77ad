//! What one step computes. A plan is all that passes from the scheduler to the device.

use crate::Media;

/// Tokens in one block of a KV slab.
pub const BLOCK_TOKENS: usize = 16;

/// An index into the model's vocabulary.
pub type TokenId = u32;

/// Names one sequence in every layer of the server. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SeqId(pub u64);

/// Identifies the tenant that a sequence's work is charged to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TenantId(pub u32);

/// A digest of all that must agree, besides tenant and tokens, for sequences to share the cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CacheScope(pub [u8; 32]);

/// The index of a KV block, which is the same in the slab of every layer in a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId(pub u32);

/// The index of a state slot, which is the same in the slab of every recurrent layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SlotId(pub u32);

/// The batch of one step. Decode rows come first. Not `Clone`: a plan is committed exactly once.
///
/// A slot that one row writes is read and written by no other, and a block that one row writes is
/// written by no other.
#[derive(Debug)]
#[must_use]
pub struct Plan {
    /// These copies run before the forward pass, all at once: no copy's source is another's target.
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

    pub fn pooling_rows(&self) -> impl Iterator<Item = &Row> {
        self.rows.iter().filter(|row| row.pooling.is_some())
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
    /// Whether the row reaches the end of its sequence, so that a token is sampled after it.
    pub samples: bool,
    /// Set if the row ends a sequence whose result is pooled. Such a row does not sample.
    pub pooling: Option<PoolingParams>,
    /// The sequence's block table in each KV pool.
    pub tables: Vec<BlockTable>,
    /// `Some` exactly if the model has recurrent layers.
    pub state: Option<StateMove>,
    /// All of the sequence's media spans. Those that the row reads are already encoded.
    pub media: Media,
    pub variant: Variant,
}

/// What the pooler and an encoder need to know of a text besides its tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PoolingParams {
    /// How many tokens at the start are an instruction that is left out of the pooling.
    pub skipped_tokens: usize,
    /// Where the second text of a pair begins. From there on, BERT's token type is 1.
    pub second_segment: Option<usize>,
}

/// The LoRA adapter and RoPE frequencies that a sequence uses. Variants share nothing in the cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Variant {
    pub adapter: Option<AdapterId>,
    /// Whether the sequence has outgrown the model's [short
    /// context](crate::ModelInfo::short_context).
    pub is_long: bool,
}

/// An index into the adapters that the model was loaded with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AdapterId(pub usize);

/// A row's blocks in one pool, from the first key that its first query sees to exactly its end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BlockTable {
    /// The index of `blocks[0]` in the sequence. Earlier blocks have left the window.
    pub first: usize,
    pub blocks: Vec<BlockId>,
    /// The sequence's first block, kept as StreamingLLM's attention sink. It is set only in a pool
    /// that keeps one, once `blocks` no longer begins with it.
    pub sink_block: Option<BlockId>,
}

impl BlockTable {
    /// Returns the entry for the sequence's block number `index`.
    pub fn block_mut(&mut self, index: usize) -> &mut BlockId {
        match &mut self.sink_block {
            Some(sink_block) if index == 0 => sink_block,
            _ => &mut self.blocks[index - self.first],
        }
    }
}

/// A row reads recurrent state from slot `from` and writes it to slot `to`. They differ only if
/// `from` is kept as a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateMove {
    /// `None` starts from zeros.
    pub from: Option<SlotId>,
    pub to: SlotId,
    /// A row does not apply its draft tokens to the state, but records them in the slot. This many
    /// of those recorded in `from` were accepted, and are replayed before the row's own tokens.
    pub replayed: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Input {
    Tokens(Vec<TokenId>),
    /// The token that the uncommitted plan samples for this sequence. It is still on the device.
    LastSampled,
    /// The newest token, then the draft tokens. A token may be sampled after each.
    Drafted(Vec<TokenId>),
}

impl Input {
    pub fn token_count(&self) -> usize {
        match self {
            Self::Tokens(tokens) | Self::Drafted(tokens) => tokens.len(),
            Self::LastSampled => 1,
        }
    }

    /// The draft tokens at the end of the input.
    pub fn draft(&self) -> &[TokenId] {
        if let Self::Drafted(tokens) = self { &tokens[1..] } else { &[] }
    }
}
