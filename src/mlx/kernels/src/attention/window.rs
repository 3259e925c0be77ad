//! Which keys a query sees, given its layer's sliding window and the StreamingLLM bound.

use std::ops::Range;

use slabserve_core::{BLOCK_TOKENS, StateKind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionWindow {
    /// A query sees itself and the `size - 1` keys before it.
    pub size: Option<usize>,
    /// A longer window that applies only to the first block, StreamingLLM's attention sink.
    pub sink_block: Option<usize>,
}

impl AttentionWindow {
    /// A bound only hides keys: it never shows one that the layer's own window hides.
    pub fn new(window: Option<usize>, bound: Option<usize>) -> Self {
        let own = window.unwrap_or(usize::MAX);
        match bound {
            Some(bound) if bound < own => Self { size: Some(bound), sink_block: Some(own) },
            _ => Self { size: window, sink_block: None },
        }
    }

    pub fn kind(self) -> StateKind {
        match (self.size, self.sink_block) {
            (None, _) => StateKind::PagedKv,
            (Some(window), None) => StateKind::WindowedKv { window },
            (Some(window), Some(_)) => StateKind::SinkKv { window },
        }
    }

    /// The first key in the window of the query at `position`.
    #[inline(always)]
    pub fn first_visible(self, position: usize) -> usize {
        self.size.map_or(0, |size| (position + 1).saturating_sub(size))
    }

    /// Whether queries from `position` on read the sink block apart from their window's blocks.
    pub fn reads_sink_block(self, position: usize) -> bool {
        self.sink_block.is_some() && self.first_visible(position) >= BLOCK_TOKENS
    }

    /// The indices of the blocks that the queries at `positions` read, in order.
    pub fn blocks(self, positions: &Range<usize>) -> impl Iterator<Item = usize> + use<> {
        let first = self.first_visible(positions.start) / BLOCK_TOKENS;
        let sink_block = self.reads_sink_block(positions.start).then_some(0);
        sink_block.into_iter().chain(first..positions.end.div_ceil(BLOCK_TOKENS))
    }

    /// The slots that the query at `position` sees in the block with this index, if the last key
    /// that it sees is at `last`.
    #[inline(always)]
    pub fn slots(self, position: usize, last: usize, block: usize) -> Range<usize> {
        let slot = |key: usize| key.saturating_sub(block * BLOCK_TOKENS).min(BLOCK_TOKENS);
        let window = if block == 0 { self.of_first_block() } else { self };
        slot(window.first_visible(position))..slot(last + 1)
    }

    #[inline(always)]
    pub fn of_first_block(self) -> Self {
        Self { size: self.sink_block.or(self.size), sink_block: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_keeps_the_attention_sink_and_the_last_tokens_within_the_layers_window() {
        for size in [None, Some(1), Some(20), Some(45)] {
            for bound in [None, Some(1), Some(16), Some(20), Some(33)] {
                let window = AttentionWindow::new(size, bound);
                for position in 0..100 {
                    let keys = window.blocks(&(position..position + 1)).flat_map(|block| {
                        window
                            .slots(position, position, block)
                            .map(move |slot| block * BLOCK_TOKENS + slot)
                    });
                    let wanted = (0..=position).filter(|&key| {
                        let within = |size: Option<usize>| size.is_none_or(|n| position - key < n);
                        within(size) && (within(bound) || key < BLOCK_TOKENS)
                    });
                    assert!(keys.eq(wanted), "{size:?} {bound:?} {position}");
                }
            }
        }
    }
}
