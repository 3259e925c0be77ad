//! Extracts the data from server-sent events.

use anyhow::{Error, Result};
use axum::body::Bytes;
use futures_util::future::ok;
use futures_util::{Stream, TryStreamExt};
use sse_stream::SseStream;

/// Skips comments, and events that have no data.
pub fn event_data<E: std::error::Error + Send + Sync + 'static>(
    bytes: impl Stream<Item = Result<Bytes, E>>,
) -> impl Stream<Item = Result<String>> {
    SseStream::from_bytes_stream(bytes)
        .try_filter_map(|event| ok(event.data.filter(|data| !data.is_empty())))
        .map_err(|error| match error {
            sse_stream::Error::Body(cause) => {
                Error::from_boxed(cause).context("the stream was cut")
            }
            other => Error::new(other).context("unreadable chunk"),
        })
}
