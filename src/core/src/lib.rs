//! The plain data that the engine and a device exchange, and the [`Executor`] trait between them.
//!
//! This crate may not know any other crate of slabserve, nor tokio, serde or clap. The kernels
//! depend on it and are slow to compile, so requests and their options do not belong here.
//!
//! Read `plan.rs` first, then `executor.rs`.

#![forbid(unsafe_code)]

mod cache;
mod executor;
mod image;
mod media;
mod model;
mod plan;
mod sampling;
mod transfer;

pub use cache::{CacheLayout, PoolSizes, StateKind};
pub use executor::{Executor, ForwardBatch, InputToken, StepId};
pub use image::{Image, PatchGeometry};
pub use media::{
    Grid, MEDIA_BIT, Media, MediaKey, MediaSpan, MropePosition, VisionChunk, VisionPlan,
};
pub use model::{Footprint, ModelInfo, Task, VisionInfo};
pub use plan::{
    AdapterId, BLOCK_TOKENS, BlockCopy, BlockId, BlockTable, CacheScope, Input, Plan,
    PoolingParams, Row, SeqId, SlotId, StateMove, TenantId, TokenId, Variant,
};
pub use sampling::{LogitAdjustment, SampledToken, SamplerParams, SamplingInput};
pub use transfer::{CacheCopier, CacheUnit, HostBuffer, HostMemory, TransferId};
