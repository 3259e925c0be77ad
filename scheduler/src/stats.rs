//! What the scheduler tells the metrics.

/// The scheduler's gauges and counters. Blocks are summed over the pools, and the `u64` fields
/// count from the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SchedulerStats {
    /// The running sequences, including those that wait for another to compute their prefix.
    pub running: usize,
    /// The waiting sequences, including preempted ones.
    pub waiting: usize,
    pub active_blocks: usize,
    pub cached_blocks: usize,
    pub free_blocks: usize,
    pub active_slots: usize,
    pub cached_slots: usize,
    pub free_slots: usize,
    pub preemptions: u64,
    /// The sum of [`Progress::cached_tokens`](crate::Progress::cached_tokens) over all sequences.
    pub cache_hit_tokens: u64,
    /// Tokens of whole blocks that matched, but were computed again for want of a snapshot.
    pub unsnapshotted_tokens: u64,
    /// The tokens that the vision encoder has produced embeddings for.
    pub encoded_tokens: u64,
    /// Draft tokens that were computed, and those of them that were accepted.
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
}

/// Where in the pools the active and the cached entries lie. A large pool is sampled evenly.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PoolMap {
    /// The cells of all the KV pools, one pool after another.
    pub blocks: Vec<Cell>,
    pub slots: Vec<Cell>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    Active,
    Cached,
    Free,
}
