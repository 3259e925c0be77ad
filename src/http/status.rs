//! The routes that report on the server. None of them waits for the engine.

use axum::Json;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::Shared;
use super::error::ApiError;
use crate::service::Gate;
use crate::telemetry;

pub async fn health(State(gate): State<Gate>) -> Result<Json<Value>, ApiError> {
    // Probes understand only 200 and 503, however the engine describes its trouble.
    gate.health().map_err(|failure| ApiError::unavailable(failure.to_string()))?;
    Ok(Json(json!({"status": "ok"})))
}

pub async fn models(State(shared): State<Shared>) -> Result<Json<Value>, ApiError> {
    let service = shared.gate.service()?;
    let model = json!({
        "id": service.model_name(),
        "object": "model",
        "created": shared.started,
        "owned_by": "slabserve",
        "max_model_len": service.limits().max_sequence_tokens,
    });
    Ok(Json(json!({"object": "list", "data": [model]})))
}

pub async fn metrics() -> impl IntoResponse {
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], telemetry::render())
}
