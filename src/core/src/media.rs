//! The spans of a prompt that stand for images, and the vision encoder's work on them.

use std::ops::Range;
use std::sync::Arc;

use crate::{CacheScope, SeqId, TenantId, TokenId};

/// Set in the tokens of a [`MediaSpan`], which are in no vocabulary.
pub const MEDIA_BIT: TokenId = 1 << 31;

/// A token's M-RoPE position in time, height and width. For text all three are equal.
pub type MropePosition = [u32; 3];

/// Tokens whose embeddings come from the vision encoder. One span stands for one
/// [`Image`](crate::Image).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MediaSpan {
    /// The span's positions in the prompt. The range is never empty.
    pub tokens: Range<usize>,
    /// A digest of the vision encoder's whole input for this span.
    pub digest: [u8; 32],
    /// The cost of encoding the span, in floating-point operations.
    pub work: u64,
    /// `None` if the model gives these tokens consecutive positions, as it does text.
    pub grid: Option<Grid>,
    /// Whether each of these tokens attends to the later ones too, so that no row may end inside
    /// the span. A row may begin inside it, since the cached part was computed with the rest.
    pub is_bidirectional: bool,
}

/// The M-RoPE positions of a span's tokens, which are in row-major order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub origin: MropePosition,
    pub columns: usize,
    /// The M-RoPE position of the text that follows the span.
    pub next: u32,
}

impl MediaSpan {
    /// Writes the digest over the span's placeholders, so that the prefix cache tells images apart.
    pub fn stamp(&self, prompt: &mut [TokenId]) {
        // The same frames, played faster, have other positions in time.
        let time = self.grid.map_or(0, |grid| grid.origin[0]);
        let words = self.digest.as_chunks().0.iter().copied().map(u32::from_le_bytes).cycle();
        for (token, word) in prompt[self.tokens.clone()].iter_mut().zip(words) {
            *token = MEDIA_BIT | (word ^ time);
        }
    }

    /// The M-RoPE position of the token at `position`, in a sequence with these spans.
    pub fn rope_position(spans: &[Self], position: usize) -> MropePosition {
        let begun = &spans[..spans.partition_point(|span| span.tokens.start <= position)];
        let Some(Self { tokens, grid: Some(grid), .. }) = begun.last() else {
            return [position as u32; 3];
        };
        if position >= tokens.end {
            return [grid.next + (position - tokens.end) as u32; 3];
        }
        let ([time, top, left], index) = (grid.origin, position - tokens.start);
        [time, top + (index / grid.columns) as u32, left + (index % grid.columns) as u32]
    }

    /// The indices of the spans that have a token in `positions`.
    pub fn within(spans: &[Self], positions: Range<usize>) -> Range<usize> {
        let first = spans.partition_point(|span| span.tokens.end <= positions.start);
        first..spans.partition_point(|span| span.tokens.start < positions.end).max(first)
    }
}

/// A sequence's spans, and who may share their embeddings.
#[derive(Clone, Debug, Default)]
pub struct Media {
    pub spans: Arc<[MediaSpan]>,
    pub tenant: TenantId,
    pub scope: CacheScope,
}

impl Media {
    pub fn key(&self, span: usize) -> MediaKey {
        MediaKey { tenant: self.tenant, scope: self.scope, digest: self.spans[span].digest }
    }
}

/// Names an entry of the encoder cache, which is shared only within a tenant and a scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MediaKey {
    pub tenant: TenantId,
    scope: CacheScope,
    digest: [u8; 32],
}

/// What the vision encoder does before the next step.
#[derive(Debug, Default)]
#[must_use]
pub struct VisionPlan {
    /// These entries of the encoder cache are dropped first, whether they are finished or not.
    pub dropped: Vec<MediaKey>,
    pub chunks: Vec<VisionChunk>,
}

/// A part of the work of encoding one span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VisionChunk {
    pub key: MediaKey,
    /// A sequence that has the image, and the index of its span there.
    pub source: (SeqId, usize),
    /// How much of the span's work is done after this chunk.
    pub until: u64,
}
