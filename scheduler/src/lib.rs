//! Decides what each step computes. Knows nothing of tensors, I/O or time.
//!
//! [`Scheduler`] is a state machine with four verbs: `submit`, `cancel`, `plan` and `commit`. The
//! same calls always give the same answers. Read `scheduler/mod.rs` first, and `memory/mod.rs`
//! for blocks, slots and the prefix cache. With pictures, `plan_encoding` comes before each `plan`.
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
mod checkpoints;
mod config;
mod encoder;
mod media;
mod memory;
mod plan;
mod queue;
mod scheduler;
mod sequence;
mod state;
mod stats;
mod submission;

pub use config::{Config, ConfigError, PoolConfig};
pub use encoder::{EncoderConfig, EncoderTurn, Media, MediaKey, Slice};
pub use media::{Grid, MEDIA_BIT, MediaSpan, Place};
pub use plan::{
    AdapterId, BLOCK_TOKENS, BlockCopy, BlockId, BlockTable, Input, Outcome, Plan, Row, SeqId,
    SlotId, StateMove, TenantId, TokenId, Variant,
};
pub use scheduler::{Decoding, Outlook, Scheduler};
pub use state::StateKind;
pub use stats::{Cell, PoolMap, Stats};
pub use submission::{CacheScope, End, Progress, Refusal, Share, Submission};
