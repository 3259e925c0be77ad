//! The slabserve daemon.

#![forbid(unsafe_code)]

pub mod request;
