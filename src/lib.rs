//! The slabserve daemon.
//!
//! A request flows one way: a dialect (`http`, `grpc`, `cli`), then `service`, then `engine`, and
//! back as events. Dialects know nothing of tensors. Start with `engine/step_loop.rs`.

#![forbid(unsafe_code)]

pub mod bench;
pub mod cli;
pub mod engine;
pub mod grpc;
pub mod http;
pub mod media;
pub mod request;
pub mod server;
pub mod service;
pub mod telemetry;
pub mod text;

pub use slabserve_files::hub;
