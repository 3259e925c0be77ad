//! Server-sent events.

use std::convert::Infallible;
use std::time::Duration;

pub use axum::response::sse::Event as Frame;
use axum::response::sse::{KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use serde::Serialize;

/// Sends a comment whenever the stream has been silent for `ping`, so that proxies keep it open.
pub fn response(
    frames: impl Stream<Item = Frame> + Send + 'static,
    ping: Option<Duration>,
) -> Response {
    let events = Sse::new(frames.map(Ok::<_, Infallible>));
    match ping {
        Some(interval) => events.keep_alive(KeepAlive::new().interval(interval)).into_response(),
        None => events.into_response(),
    }
}

pub fn data(chunk: &impl Serialize) -> Frame {
    Frame::default().json_data(chunk).expect("wire types are plain JSON")
}

/// An event that is named after its data's `type`.
pub fn named(chunk: &impl Serialize) -> Frame {
    let json = serde_json::to_value(chunk).expect("wire types are plain JSON");
    let name = json["type"].as_str().expect("a named event has a type");
    Frame::default().event(name).data(json.to_string())
}
