//! The HTTP dialects: OpenAI's, Anthropic's and llama-server's. Wire types in, events out.
//!
//! Start at `routes.rs`, which lists every route. Each one that generates is a
//! [`dialect::Dialect`], and `respond.rs` runs them all. `fields/` reads what they share.

mod anthropic;
mod blocks;
mod body;
mod dialect;
mod error;
mod fields;
mod job;
mod llama_server;
mod logprobs;
mod openai;
mod openapi;
mod respond;
mod routes;
mod sse;
mod status;
#[cfg(test)]
mod tests;
mod timings;

use axum::Router;
use axum::extract::FromRef;

use crate::service::Gate;

pub fn router(gate: Gate, max_body: usize) -> Router {
    let mut router = Router::new();
    for route in routes::all() {
        for path in route.paths {
            router = router.route(path, route.handler.clone());
        }
    }
    router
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

fn new_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", rand::random::<u128>())
}
