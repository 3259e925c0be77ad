//! The one loop that steps every request. Start with `step_loop.rs`, then `pipeline.rs`.
//! `engines.rs` lets several models take turns at it.
//!
//! Requests come in as token ids through the [`request::Engine`] trait, and the device is behind
//! the [`slabserve_core::Executor`] trait. This crate may not know MLX, text, metric names or the
//! engine's flags.

#![forbid(unsafe_code)]

mod batch;
mod builder;
mod config;
mod engines;
mod handle;
mod loading;
mod memory;
mod pipeline;
mod profile;
mod queue_deadlines;
pub mod request;
mod request_state;
mod requests;
mod sampling_state;
#[cfg(test)]
mod simulation;
mod speculation;
mod stats;
mod step_loop;
mod thread;
mod tiers;
mod validation;
mod warm_up;
mod watchdog;
mod workers;

pub use builder::EngineBuilder;
pub use config::{CacheConfig, EngineConfig, KvPoolSize, SpeculationConfig};
pub use handle::{EngineHandle, EngineId, NewRequest};
pub use memory::{DeviceMemory, Estimate, MemoryDivision, MemoryNeeds, MemoryShare};
pub use profile::{DeviceProfile, MemoryPolicy, StepCost};
pub use slabserve_scheduler::{Cell, PoolMap, SchedulerStats, VisionConfig};
pub use stats::{Stat, StatLogger};
pub use step_loop::StepLoop;
pub use thread::{Command, EngineThread, Inbox};
pub use tiers::{
    DiskSettings, ModelFiles, TenantNames, Tier, TierFault, TierLogger, TierSettings, TierStat,
    TierStore,
};
