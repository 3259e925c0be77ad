//! The engine's settings, as plain data.

use std::time::Duration;

use slabserve_core::ModelInfo;
use slabserve_scheduler::VisionConfig;

use crate::{MemoryPolicy, StepCost};

#[derive(Clone, Debug)]
pub struct EngineConfig {
    /// The most sequences that run at once.
    pub max_num_seqs: usize,
    /// The token budget of one step.
    pub max_batch_tokens: usize,
    /// The token budget of a step that has only background work.
    pub max_background_tokens: usize,
    /// The most tokens in a prompt and its reply together. `None` is the model's own limit.
    pub max_sequence_tokens: Option<usize>,
    /// Queues each step before the previous one is read.
    pub overlap: bool,
    /// Pads each step to one of a few sizes, which are all run once at start.
    pub pad_batches: bool,
    /// The most requests that may wait.
    pub max_queue: usize,
    /// How long a request may wait for its first step.
    pub queue_timeout: Duration,
    pub cache: CacheConfig,
    pub vision: VisionConfig,
    pub speculation: SpeculationConfig,
    pub memory: MemoryPolicy,
}

/// A size that is `None` is chosen to fit the device.
#[derive(Clone, Copy, Debug)]
pub struct CacheConfig {
    pub kv_pool: Option<KvPoolSize>,
    pub state_slots: Option<usize>,
    pub prefix_caching: bool,
    /// This model's part of the memory for pools, if it shares the device. It bounds only the sizes
    /// that are chosen.
    pub max_pool_bytes: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub enum KvPoolSize {
    Tokens(usize),
    Bytes(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct SpeculationConfig {
    /// Drafts by looking the newest tokens up in the sequence's own history.
    pub ngram: bool,
    /// Zero turns speculation off.
    pub max_draft_tokens: usize,
    pub step_cost: StepCost,
}

impl EngineConfig {
    /// The most tokens in a prompt and its reply together, if the pools are large enough.
    pub fn context(&self, model: &ModelInfo) -> usize {
        self.max_sequence_tokens.unwrap_or(model.context)
    }

    /// The longest draft that any row will have.
    pub fn max_draft_tokens(&self) -> usize {
        self.speculation.max_draft_tokens.min(self.max_speculative_batch() - 1)
    }

    /// Drafts fill a step only up to this many tokens.
    pub(crate) fn max_speculative_batch(&self) -> usize {
        self.max_batch_tokens.min(self.speculation.step_cost.compute_bound_tokens)
    }
}
