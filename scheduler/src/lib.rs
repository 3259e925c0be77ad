//! Decides what each step computes. Knows nothing of tensors, I/O or time.
//!
//! [`Scheduler`] is a state machine with four verbs: `submit`, `cancel`, `plan` and `commit`. The
//! same calls always give the same answers. Read `scheduler.rs` first.
//!
//! # Invariants
//!
//! - A sequence is either running, with a seat and blocks for all of its tokens, or waiting, with
//!   neither.
//! - Every accepted sequence fits the pool alone, and the oldest running one is never preempted,
//!   so some sequence always advances.
//! - A sequence that is not cancelled reports each of its tokens once, and then one [`End`].
//! - At most two plans are uncommitted, and they are executed and committed in order. That is why
//!   a block may be freed while a plan still names it: its next owner writes in a later step.
//! - Broken accounting panics. Bad input is a [`ConfigError`] or a [`Refusal`].

mod blocks;
mod budget;
mod config;
mod plan;
mod queue;
mod scheduler;
mod sequence;
mod state;
mod submission;

pub use config::{Config, ConfigError};
pub use plan::{BLOCK_TOKENS, BlockId, Input, Outcome, Plan, Row, SeqId, TenantId, TokenId};
pub use scheduler::{Scheduler, Stats};
pub use state::StateKind;
pub use submission::{End, Progress, Refusal, Submission};
