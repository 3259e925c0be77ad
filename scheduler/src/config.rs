//! The limits within which the scheduler works.

use crate::BLOCK_TOKENS;

#[derive(Clone, Debug)]
pub struct SchedulerConfig {
    /// One pool for each distinct kind of attention layer. Empty if the model has no attention.
    pub pools: Vec<PoolConfig>,
    /// The number of state slots, live and cached. `Some` exactly if the model has
    /// recurrent layers.
    pub state_slots: Option<usize>,
    pub prefix_cache: bool,
    /// The most sequences that run at once. `state_slots` also caps this number.
    pub max_num_seqs: usize,
    /// The token budget of one step. May be below `max_num_seqs`.
    pub max_batch_tokens: usize,
    /// How far a step may pass its budget to finish a bidirectional span or an encoder's row. It
    /// must be at least the length of the longest of those, less one.
    pub max_overrun_tokens: usize,
    /// The token budget of a step that has only background rows. At most `max_batch_tokens` apply.
    pub max_background_tokens: usize,
    /// A submission that cannot start is refused when this many sequences wait, unless its tenant
    /// has less than an equal share of the queue. May be zero.
    pub max_waiting: usize,
    /// The most tokens in a prompt and its reply together.
    pub max_sequence_tokens: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolConfig {
    /// A query sees itself and the `window - 1` keys before it, or all of them if `None`.
    pub window: Option<usize>,
    /// Whether a sequence keeps its first block, as StreamingLLM's attention sink, when the window
    /// has moved past it.
    pub keeps_sink: bool,
    pub blocks: usize,
}

impl PoolConfig {
    /// The most blocks that one sequence holds, however long it is.
    pub fn most_held(&self, max_batch_tokens: usize) -> usize {
        let held = |it| {
            SchedulerConfig::window_blocks(it, max_batch_tokens) + usize::from(self.keeps_sink)
        };
        self.window.map_or(usize::MAX, held)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("`{field}` must be at least 1")]
    Zero { field: &'static str },
    #[error("a KV pool has {blocks} blocks, but the limit is {}", u32::MAX)]
    TooManyBlocks { blocks: usize },
    #[error("there are {slots} state slots, but the limit is {}", u32::MAX)]
    TooManySlots { slots: usize },
}

impl SchedulerConfig {
    /// The most blocks in one sequence's table in a windowed pool: a chunk and the keys before it,
    /// beginning at the very end of a block.
    pub fn window_blocks(window: usize, max_batch_tokens: usize) -> usize {
        let keys = window.saturating_sub(1).saturating_add(max_batch_tokens);
        1 + keys.saturating_sub(1).div_ceil(BLOCK_TOKENS)
    }

    pub(crate) fn longest_table(&self, pool: &PoolConfig) -> usize {
        pool.most_held(self.max_batch_tokens.saturating_add(self.max_overrun_tokens))
    }

    /// The longest sequence that fits. A pool that can hold the longest table sets no limit.
    pub fn longest_sequence(&self) -> usize {
        let limiting = self.pools.iter().filter(|pool| pool.blocks < self.longest_table(pool));
        limiting.map(|pool| pool.blocks * BLOCK_TOKENS).fold(self.max_sequence_tokens, usize::min)
    }

    /// A model with no pool and no slots is an encoder. It cannot resume a sequence, so each gets
    /// one row.
    pub fn is_stateless(&self) -> bool {
        self.pools.is_empty() && self.state_slots.is_none()
    }

    pub fn max_num_seqs(&self) -> usize {
        self.max_num_seqs.min(self.state_slots.unwrap_or(usize::MAX))
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        let sizes = [
            ("state_slots", self.state_slots),
            ("max_num_seqs", Some(self.max_num_seqs)),
            ("max_batch_tokens", Some(self.max_batch_tokens)),
            ("max_background_tokens", Some(self.max_background_tokens)),
            ("max_sequence_tokens", Some(self.max_sequence_tokens)),
        ];
        let pool_sizes = (self.pools.iter())
            .flat_map(|pool| [("blocks", Some(pool.blocks)), ("window", pool.window)]);
        if let Some((field, _)) = pool_sizes.chain(sizes).find(|&(_, size)| size == Some(0)) {
            return Err(ConfigError::Zero { field });
        }
        let is_too_many = |count: usize| u32::try_from(count).is_err();
        if let Some(pool) = self.pools.iter().find(|pool| is_too_many(pool.blocks)) {
            return Err(ConfigError::TooManyBlocks { blocks: pool.blocks });
        }
        match self.state_slots {
            Some(slots) if is_too_many(slots) => Err(ConfigError::TooManySlots { slots }),
            _ => Ok(()),
        }
    }
}
