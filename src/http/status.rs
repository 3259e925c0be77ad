//! The routes that report on the server. None of them waits for the engine.

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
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
    Ok(Json(json!({"object": "list", "data": [describe_model(&shared)?]})))
}

pub async fn model(
    State(shared): State<Shared>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let served = shared.gate.service()?.model_name();
    if !id.is_ok_and(|Path(id)| id == served) {
        let message = format!("there is no such model: this server has only {served}");
        return Err(ApiError::new(StatusCode::NOT_FOUND, message));
    }
    Ok(Json(describe_model(&shared)?))
}

fn describe_model(shared: &Shared) -> Result<Value, ApiError> {
    let service = shared.gate.service()?;
    Ok(json!({
        "id": service.model_name(),
        "object": "model",
        "created": shared.started,
        "owned_by": "slabserve",
        "max_model_len": service.limits().max_sequence_tokens,
    }))
}

pub async fn metrics() -> impl IntoResponse {
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], telemetry::render())
}
