//! The HTTP APIs: OpenAI's, Anthropic's and llama-server's. Wire types in, events out.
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
mod page;
mod query;
mod rerank;
mod respond;
mod routes;
mod sse;
mod status;
#[cfg(test)]
mod tests;
mod timings;
mod usage;

use std::sync::Arc;

use axum::Router;
use axum::extract::{FromRef, Request};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use error::ApiError;
pub use fields::IGNORED_TOOLS_HEADER;
pub use openai::responses::ResponseStore;

use crate::request::Failure;
use crate::service::{Caller, ModelRegistry};
use crate::telemetry;

pub fn router(
    models: Arc<ModelRegistry>,
    max_body: usize,
    responses: Arc<ResponseStore>,
) -> Router {
    let mut router = Router::new();
    for route in routes::all() {
        let handler = match route.refuse {
            Some(refuse) => route
                .handler
                .route_layer(from_fn(move |request, next| require_caller(refuse, request, next))),
            None => route.handler,
        };
        for path in route.paths {
            router = router.route(path, handler.clone());
        }
    }
    router
        .fallback(error::not_found)
        .method_not_allowed_fallback(error::method_not_allowed)
        .with_state(Shared { models, responses, max_body, started: unix_time() })
}

/// Answers a request that is rejected before routing, in the error format of its route's API.
pub fn refuse(request: Request, failure: Failure) -> Response {
    let route = routes::all().into_iter().find(|it| it.paths.contains(&request.uri().path()));
    let refuse = route.and_then(|it| it.refuse).unwrap_or(ApiError::into_response);
    body::discard(request.into_body().into_data_stream());
    refuse(failure.into())
}

async fn require_caller(
    refuse: fn(ApiError) -> Response,
    request: Request,
    next: Next,
) -> Response {
    if request.extensions().get::<Caller>().is_some() {
        return next.run(request).await;
    }
    telemetry::record_unauthorized();
    body::discard(request.into_body().into_data_stream());
    refuse(Failure::Unauthorized.into())
}

#[derive(Clone)]
struct Shared {
    models: Arc<ModelRegistry>,
    responses: Arc<ResponseStore>,
    max_body: usize,
    started: i64,
}

impl FromRef<Shared> for Arc<ModelRegistry> {
    fn from_ref(shared: &Shared) -> Self {
        shared.models.clone()
    }
}

fn unix_time() -> i64 {
    jiff::Timestamp::now().as_second()
}

fn new_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", rand::random::<u128>())
}
