//! Decides what each step computes: admission, chunked prefill, preemption and the prefix cache.
//!
//! This crate may not know tensors, I/O or the clock. [`Scheduler`] is a deterministic state
//! machine with four main calls: `submit`, `cancel`, `plan` and `commit`. With images,
//! `plan_vision` comes before each `plan`.
//!
//! Read `scheduler/mod.rs` first, then `cache/mod.rs` for blocks, slots and the prefix cache.
//!
//! # Invariants
//!
//! - A sequence is running, following or waiting. A running one has a slot and blocks for all of
//!   its tokens (in a windowed pool, for its next step). A follower counts toward `max_num_seqs`
//!   but has no memory, while a running sequence computes its prefix. A waiting one holds nothing.
//! - Every accepted sequence fits the pools alone, and the oldest running one is never preempted,
//!   so some sequence always advances. The cache is evicted before any sequence is preempted.
//! - What the cache lists was computed from exactly the tokens of its key, for the same tenant,
//!   [`Variant`] and [`CacheScope`], and is not overwritten while it is listed.
//! - A sequence that is not cancelled reports each of its tokens once, and then one [`End`].
//! - At most two plans are uncommitted, and they are executed and committed in order. That is why a
//!   block or slot may be freed, or shared, while a plan still names it: its next user comes in a
//!   later step.
//! - Draft tokens use only spare budget and blocks, and are neither published nor kept until they
//!   are accepted. A plan with draft tokens is committed before the next is made.
//! - An encoder's sequence has one row, and takes nothing from the cache.
//! - A running sequence that is loading from the tiers has no row and publishes nothing.
//! - Broken accounting panics. Bad input is a [`ConfigError`] or a [`Refusal`].

mod budget;
mod cache;
mod config;
mod draft_model;
mod queue;
mod scheduler;
mod sequence;
mod snapshots;
mod stats;
mod submission;
mod tiers;
mod vision;
mod whole_rows;

pub use config::{ConfigError, PoolConfig, SchedulerConfig};
pub use draft_model::{DraftRequest, DraftScheduler};
pub use scheduler::{Decoding, DeviceClaim, Scheduler, SequenceCounts, StepForecast, TenantCounts};
pub use slabserve_core::{
    AdapterId, BLOCK_TOKENS, BlockCopy, BlockId, BlockTable, CacheScope, CacheUnit, Grid, Input,
    MEDIA_BIT, Media, MediaKey, MediaSpan, Plan, PoolingParams, Row, SeqId, SlotId, StateMove,
    TenantId, TokenId, Variant, VisionChunk, VisionPlan,
};
pub use stats::{Cell, PoolMap, SchedulerStats};
pub use submission::{End, Outcome, Progress, Refusal, ServiceClass, Share, Submission};
pub use tiers::{Load, LoadId, TierConfig, TierIndex, TierKey};
pub use vision::VisionConfig;
