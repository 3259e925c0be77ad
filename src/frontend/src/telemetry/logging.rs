//! Where log lines go: to stderr, filtered by `RUST_LOG`, so that stdout carries replies alone.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{IsTerminal, Write, stderr};
use std::panic::PanicHookInfo;
use std::sync::Arc;

use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::MakeWriter;

use super::log_queue::LogQueue;

/// Dependencies log only warnings and errors.
const DEFAULT_FILTER: &str = "warn,slabserve=info";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// The process's log.
#[derive(Clone)]
pub struct Log {
    format: LogFormat,
    queue: Option<Arc<LogQueue>>,
}

impl Log {
    /// Writes each line at once, so that it keeps its place among a command's other output.
    pub fn for_command() -> Self {
        subscribe(LogFormat::Text, stderr);
        Self { format: LogFormat::Text, queue: None }
    }

    /// Drops lines, those of a panic too, rather than wait for stderr.
    pub fn for_server(format: LogFormat) -> Self {
        let queue = LogQueue::start(stderr());
        subscribe(format, queue.clone());
        let log = Self { format, queue: Some(queue) };
        let for_hook = log.clone();
        std::panic::set_hook(Box::new(move |panic| {
            for_hook.error(&describe(panic));
            // The panic may end the process.
            for_hook.flush();
        }));
        log
    }

    /// Reports an error that the user must see.
    pub fn error(&self, message: &str) {
        let line = format!("error: {message}\n");
        match (self.format, &self.queue) {
            (LogFormat::Json, _) => tracing::error!("{message}"),
            (LogFormat::Text, Some(queue)) => queue.push(line.as_bytes()),
            (LogFormat::Text, None) => _ = stderr().write_all(line.as_bytes()),
        }
    }

    /// Gives the last lines a moment to be written. Call it before the process exits.
    pub fn flush(&self) {
        if let Some(queue) = &self.queue {
            queue.drain();
        }
    }
}

fn subscribe(format: LogFormat, writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
    let filter = std::env::var("RUST_LOG").ok().filter(|filter| !filter.is_empty());
    let colour = stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let logger = tracing_subscriber::fmt()
        // A failed write would be reported with `eprintln!`, which panics if stderr is closed.
        .log_internal_errors(false)
        .with_env_filter(EnvFilter::new(filter.as_deref().unwrap_or(DEFAULT_FILTER)))
        .with_writer(writer)
        .with_target(false);
    match format {
        LogFormat::Text => logger.with_ansi(colour).init(),
        LogFormat::Json => logger.json().flatten_event(true).init(),
    }
}

fn describe(panic: &PanicHookInfo) -> String {
    let (thread, trace) = (std::thread::current(), Backtrace::capture());
    let message = format!("thread {:?} {panic}", thread.name().unwrap_or("unnamed"));
    match trace.status() {
        BacktraceStatus::Captured => format!("{message}\n{trace}"),
        _ => message,
    }
}
