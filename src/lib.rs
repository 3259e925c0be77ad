//! The slabserve daemon.

#![forbid(unsafe_code)]

pub mod bench;
pub mod hub;
pub mod request;
pub mod telemetry;
pub mod text;
