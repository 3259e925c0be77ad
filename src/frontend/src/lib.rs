//! Everything between a client and the engine: HTTP, gRPC, tenants, templates and metrics.
//!
//! A request flows one way: an API (`http`, `grpc`), then `service`, then the engine, and back as
//! events. Start with `service/generation.rs`. This crate may not know MLX, plans or block tables.

#![forbid(unsafe_code)]

pub mod grpc;
pub mod http;
pub mod media;
pub mod request;
pub mod server;
pub mod service;
pub mod telemetry;
pub mod text;
pub mod toml_file;
