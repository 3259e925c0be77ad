//! The routes that report on the server. None of them waits for the engine.

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use schemars::JsonSchema;
use serde::Serialize;

use super::Shared;
use super::error::ApiError;
use crate::service::Gate;
use crate::telemetry;

#[derive(Serialize, JsonSchema)]
pub struct Health {
    status: &'static str,
}

#[derive(Serialize, JsonSchema)]
pub struct Models {
    object: &'static str,
    data: [Model; 1],
}

#[derive(Serialize, JsonSchema)]
pub struct Model {
    id: String,
    object: &'static str,
    created: i64,
    owned_by: &'static str,
    /// The most tokens in a prompt and its reply together
    max_model_len: usize,
}

pub async fn health(State(gate): State<Gate>) -> Result<Json<Health>, ApiError> {
    // Probes understand only 200 and 503, however the engine describes its trouble.
    gate.health().map_err(|failure| ApiError::unavailable(failure.to_string()))?;
    Ok(Json(Health { status: "ok" }))
}

pub async fn models(State(shared): State<Shared>) -> Result<Json<Models>, ApiError> {
    Ok(Json(Models { object: "list", data: [describe_model(&shared)?] }))
}

pub async fn model(
    State(shared): State<Shared>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Model>, ApiError> {
    let served = shared.gate.service()?.model_name();
    if !id.is_ok_and(|Path(id)| id == served) {
        let message = format!("there is no such model: this server has only {served}");
        return Err(ApiError::new(StatusCode::NOT_FOUND, message));
    }
    Ok(Json(describe_model(&shared)?))
}

fn describe_model(shared: &Shared) -> Result<Model, ApiError> {
    let service = shared.gate.service()?;
    Ok(Model {
        id: service.model_name().to_owned(),
        object: "model",
        created: shared.started,
        owned_by: "slabserve",
        max_model_len: service.limits().max_sequence_tokens,
    })
}

pub async fn pool() -> Json<telemetry::PoolMap> {
    Json(telemetry::pool_map())
}

pub async fn metrics() -> impl IntoResponse {
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], telemetry::render())
}
