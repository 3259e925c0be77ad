//! End-to-end tests: the real binary and engine, on the tiny fixtures and on the real SmolLM2.
//!
//! Nothing here measures time. To see how far the answers are from the references:
//! `cargo test --test e2e -- --nocapture accuracy`

mod accuracy;
mod adapters;
mod apis;
mod bad_checkpoints;
mod batch_invariance;
mod cache_bits;
mod cache_reuse;
mod cache_tiers;
mod cancellation;
mod chat_turns;
mod check;
mod checkpoints;
mod combinations;
mod command_line;
mod deepseek;
mod downloads;
mod embeddings;
mod estimate;
mod families;
mod formats;
mod gguf;
mod harness;
mod hybrid_accuracy;
mod image_input;
mod images;
mod in_process;
mod isolation;
mod kv;
mod llama_flags;
mod logging;
mod manual;
mod neighbours;
mod operations;
mod pools;
mod quantized;
mod refusals;
mod reloads;
mod replies;
mod sampling;
mod scheduling;
mod scoring;
mod several_models;
mod soak;
mod speculation;
mod structured;
mod telemetry;
mod tenants;
mod terminal;
mod usage;
