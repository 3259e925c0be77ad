//! The `slabserve` command: its flags, and the wiring of the front end, the engine and MLX.
//!
//! This crate may not know arrays or plans. docs/architecture.md has a map of the other crates.

#![forbid(unsafe_code)]

pub mod bench;
pub mod cli;
pub mod startup;
