//! Where log lines go.

use std::io::{IsTerminal, stderr};

use tracing_subscriber::EnvFilter;

/// Dependencies speak only when something is wrong.
const DEFAULT_FILTER: &str = "warn,slabserve=info";

/// Logs to stderr, filtered by `RUST_LOG`, so that stdout carries replies alone.
pub fn init_logging() {
    let filter = std::env::var("RUST_LOG").ok().filter(|filter| !filter.is_empty());
    let colour = stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(filter.as_deref().unwrap_or(DEFAULT_FILTER)))
        .with_writer(stderr)
        .with_ansi(colour)
        .with_target(false)
        .init();
}
