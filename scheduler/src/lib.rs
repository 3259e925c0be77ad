//! Decides what each step computes. Knows nothing of tensors, I/O or time.

mod plan;
mod state;

pub use plan::{BLOCK_TOKENS, BlockId, Input, Outcome, Plan, Row, SeqId, TenantId, TokenId};
pub use state::StateKind;

/// A snapshot for the metrics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub running: usize,
    pub waiting: usize,
    pub active_blocks: usize,
    pub cached_blocks: usize,
    pub free_blocks: usize,
    /// Since the start.
    pub preemptions: u64,
}
