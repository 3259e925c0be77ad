//! The HTTP dialect: OpenAI's routes, health and metrics. Wire types in, events out.
//!
//! `chat.rs` and `completions.rs` each describe one route; `respond.rs` runs both.

mod body;
mod chat;
mod completions;
mod error;
mod options;
mod respond;
mod status;
#[cfg(test)]
mod tests;
mod text_or_list;
mod unsupported;

use axum::Router;
use axum::extract::FromRef;
use axum::routing::{get, post};

use crate::service::Gate;

pub fn router(gate: Gate, max_body: usize) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(respond::generate::<chat::Chat>))
        .route("/v1/completions", post(respond::generate::<completions::Completions>))
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*id}", get(status::model))
        .route("/health", get(status::health))
        .route("/v1/health", get(status::health))
        .route("/metrics", get(status::metrics))
        .fallback(error::not_found)
        .method_not_allowed_fallback(error::method_not_allowed)
        .with_state(Shared { gate, max_body, started: unix_time() })
}

#[derive(Clone)]
struct Shared {
    gate: Gate,
    max_body: usize,
    started: i64,
}

impl FromRef<Shared> for Gate {
    fn from_ref(shared: &Shared) -> Self {
        shared.gate.clone()
    }
}

fn unix_time() -> i64 {
    jiff::Timestamp::now().as_second()
}
