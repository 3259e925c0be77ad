//! Decides what each step computes. Knows nothing of tensors, I/O or time.
//!
//! [`Scheduler`] is a state machine with four verbs: `submit`, `cancel`, `plan` and `commit`. The
//! same calls always give the same answers. Read `scheduler/mod.rs` first, and `cache/mod.rs`
//! for blocks, slots and the prefix cache. With images, `plan_vision` comes before each `plan`.
//!
//! # Invariants
//!
//! - A sequence is running, with a seat, a slot and blocks for all of its tokens (in a windowed
//!   pool, for its next step); or following, with only a seat, while a running one computes its
//!   prefix; or waiting, with nothing.
//! - Every accepted sequence fits the pools alone, and the oldest running one is never preempted,
//!   so some sequence always advances. The cache is evicted before anyone is preempted.
//! - What the cache lists was computed from exactly the tokens of its key, for the same tenant,
//!   [`Variant`] and [`CacheScope`], and is not overwritten while it is listed.
//! - A sequence that is not cancelled reports each of its tokens once, and then one [`End`].
//! - At most two plans are uncommitted, and they are executed and committed in order. That is why
//!   a block or slot may be freed, or shared, while a plan still names it: its next user comes in a
//!   later step.
//! - A draft takes only tokens and blocks that nobody else wants, and nothing is published or kept
//!   of it until it is accepted. A plan with one is committed before the next is made.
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
mod vision;

pub use config::{ConfigError, PoolConfig, SchedulerConfig};
pub use draft_model::{DraftRequest, DraftScheduler};
pub use scheduler::{Decoding, Scheduler, StepForecast};
pub use slabserve_core::{
    AdapterId, BLOCK_TOKENS, BlockCopy, BlockId, BlockTable, CacheScope, Grid, Input, MEDIA_BIT,
    Media, MediaKey, MediaSpan, Outcome, Plan, Row, SeqId, SlotId, StateMove, TenantId, TokenId,
    Variant, VisionChunk, VisionPlan,
};
pub use stats::{Cell, PoolMap, SchedulerStats};
pub use submission::{End, Progress, Refusal, Share, Submission};
pub use vision::VisionConfig;
