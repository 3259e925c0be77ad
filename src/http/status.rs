//! The routes that report on the server. None of them waits for the engine.

use std::sync::Arc;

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
use crate::service::ModelRegistry;
use crate::telemetry;

#[derive(Serialize, JsonSchema)]
pub struct Health {
    status: &'static str,
}

#[derive(Serialize, JsonSchema)]
pub struct Models {
    object: &'static str,
    data: Vec<Model>,
}

#[derive(Serialize, JsonSchema)]
pub struct Model {
    id: String,
    object: &'static str,
    created: i64,
    owned_by: &'static str,
    /// The most tokens in a prompt and its reply together
    max_model_len: usize,
    /// For an adapter, the model that it adapts
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<String>,
}

pub async fn health(State(models): State<Arc<ModelRegistry>>) -> Result<Json<Health>, ApiError> {
    // Probes understand only 200 and 503, however the engine describes its trouble.
    models.health().map_err(|failure| ApiError::unavailable(failure.to_string()))?;
    Ok(Json(Health { status: "ok" }))
}

pub async fn models(State(shared): State<Shared>) -> Result<Json<Models>, ApiError> {
    Ok(Json(Models { object: "list", data: describe_models(&shared)? }))
}

pub async fn model(
    State(shared): State<Shared>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Model>, ApiError> {
    let (models, id) = (describe_models(&shared)?, id.ok().map(|Path(id)| id));
    let served = Vec::from_iter(models.iter().map(|model| &*model.id)).join(", ");
    let found = models.into_iter().find(|model| Some(&model.id) == id.as_ref());
    let message = format!("there is no such model: this server has only {served}");
    found.map(Json).ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, message))
}

/// The model, and then its adapters.
fn describe_models(shared: &Shared) -> Result<Vec<Model>, ApiError> {
    let service = shared.models.resolve(None)?;
    let describe = |id: &str, parent: Option<&str>| Model {
        id: id.into(),
        object: "model",
        created: shared.started,
        owned_by: "slabserve",
        max_model_len: service.limits().max_sequence_tokens,
        parent: parent.map(String::from),
    };
    let own = service.model_name();
    let adapters = service.adapter_names().iter().map(|name| describe(name, Some(own)));
    Ok([describe(own, None)].into_iter().chain(adapters).collect())
}

pub async fn pool() -> Json<telemetry::PoolMap> {
    Json(telemetry::pool_map())
}

pub async fn metrics() -> impl IntoResponse {
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], telemetry::render())
}
