//! The slabserve daemon.

#![forbid(unsafe_code)]

pub mod hub;
pub mod request;
