//! Where log lines go.

use std::io::{IsTerminal, stderr};

use tracing_subscriber::EnvFilter;

/// Dependencies log only warnings and errors.
const DEFAULT_FILTER: &str = "warn,slabserve=info";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Logs to stderr, filtered by `RUST_LOG`, so that stdout carries replies alone.
pub fn init_logging(format: LogFormat) {
    let filter = std::env::var("RUST_LOG").ok().filter(|filter| !filter.is_empty());
    let colour = stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let logger = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(filter.as_deref().unwrap_or(DEFAULT_FILTER)))
        .with_writer(stderr)
        .with_target(false);
    match format {
        LogFormat::Text => logger.with_ansi(colour).init(),
        LogFormat::Json => logger.json().flatten_event(true).init(),
    }
}
