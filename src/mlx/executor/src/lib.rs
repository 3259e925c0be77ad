//! The [`slabserve_core::Executor`] that runs on MLX. Start with `executor.rs`.
//!
//! This crate may not know requests, tenants or the scheduler. Its arrays stay on the thread that
//! loaded the model, and only plain data leaves it.

#![forbid(unsafe_code)]

mod copier;
mod executor;
mod loader;
mod shared_backend;
mod vision;

pub use loader::{AdapterConfig, ExecutorConfig, ExecutorLoader, LoadFormat, check_model};
pub use slabserve_models::Quantize;
pub use vision::VisionBatching;
