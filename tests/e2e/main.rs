//! End-to-end tests: the real binary and engine, on the tiny fixtures and on the real SmolLM2.
//!
//! Nothing here measures time. To see how far the answers are from the references:
//! `cargo test --test e2e -- --nocapture accuracy`

mod accuracy;
mod bad_checkpoints;
mod cancellation;
mod checkpoints;
mod command_line;
mod company;
mod harness;
mod in_process;
mod isolation;
mod operations;
mod refusals;
mod replies;
mod sampling;
mod scheduling;
