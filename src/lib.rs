//! The slabserve daemon.

#![forbid(unsafe_code)]

pub mod bench;
pub mod grpc;
pub mod http;
pub mod hub;
pub mod request;
pub mod server;
pub mod service;
pub mod telemetry;
pub mod text;
