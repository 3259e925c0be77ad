//! Logs why calls were refused, at a bounded rate.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;

use crate::request::Failure;

/// Each tenant and status gets this many lines in a window, and then one that counts the rest.
const LINES_PER_WINDOW: usize = 10;
const WINDOW: Duration = Duration::from_secs(5);
const MAX_REASON_BYTES: usize = 256;

/// An error that a call got in place of its answer.
#[derive(Clone)]
pub struct Refusal {
    /// The HTTP status or the gRPC code.
    status: String,
    reason: String,
}

/// A call that has no valid key has no tenant.
type Key = (Option<Arc<str>>, String);

#[derive(Default)]
pub struct RefusalLog {
    windows: DashMap<Key, Window>,
}

#[derive(Default)]
struct Window {
    refusals: usize,
    last_reason: String,
}

impl Refusal {
    pub fn new(status: String, message: &str) -> Self {
        Self { status, reason: shortened(message) }
    }

    pub fn invalid(status: String, message: &str) -> Self {
        Self { status, reason: only_the_field(message) }
    }
}

/// What a log line may say of `failure`.
pub(super) fn reason(failure: &Failure) -> String {
    match failure {
        Failure::Invalid { field, .. } => only_the_field(field),
        other => shortened(&other.to_string()),
    }
}

/// Keeps only the field that `message` starts with, because the rest may quote a prompt.
fn only_the_field(message: &str) -> String {
    let mut words = message.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    shortened(&format!("invalid {}", words.next().unwrap_or_default()))
}

fn shortened(message: &str) -> String {
    message[..message.floor_char_boundary(MAX_REASON_BYTES)].into()
}

impl RefusalLog {
    pub fn record(self: &Arc<Self>, tenant: Option<Arc<str>>, Refusal { status, reason }: Refusal) {
        let key = (tenant, status);
        let mut window = self.windows.entry(key.clone()).or_default();
        window.refusals += 1;
        if window.refusals <= LINES_PER_WINDOW {
            write(&key, &reason, 1);
        }
        window.last_reason = reason;
        if window.refusals == 1 {
            tokio::spawn(self.clone().end_window(key));
        }
    }

    async fn end_window(self: Arc<Self>, key: Key) {
        tokio::time::sleep(WINDOW).await;
        let ended = self.windows.remove(&key);
        if let Some((_, window)) = ended.filter(|(_, window)| window.refusals > LINES_PER_WINDOW) {
            write(&key, &window.last_reason, window.refusals - LINES_PER_WINDOW);
        }
    }
}

fn write((tenant, status): &Key, reason: &str, count: usize) {
    tracing::warn!(tenant = tenant.as_deref(), status, reason, count, "request refused");
}
