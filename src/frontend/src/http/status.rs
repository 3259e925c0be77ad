//! The routes that report on the server. None of them waits for the engine.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{ConnectInfo, Path, State};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::Serialize;

use super::Shared;
use super::error::ApiError;
use super::query::{self, Parameters};
use crate::service::{Caller, ModelRegistry, ModelSpec};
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
    /// What the model does: "generate", "embed" or "rerank"
    task: &'static str,
    /// For an adapter, the model that it adapts
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<String>,
}

pub async fn health(State(models): State<Arc<ModelRegistry>>) -> Result<Json<Health>, ApiError> {
    // Probes understand only 200 and 503, whatever kind of failure the engine reports.
    models.health().map_err(|failure| ApiError::unavailable(failure.to_string()))?;
    Ok(Json(Health { status: "ok" }))
}

/// Lists each model that the caller may use, loaded or not, and after each its adapters.
pub async fn models(
    State(shared): State<Shared>,
    Extension(caller): Extension<Caller>,
) -> Result<Json<Models>, ApiError> {
    let mut data = Vec::new();
    for spec in shared.models.specs()? {
        data.extend(spec.names_for(&caller).map(|name| describe(&spec, name, shared.started)));
    }
    Ok(Json(Models { object: "list", data }))
}

pub async fn model(
    State(Shared { models, started, .. }): State<Shared>,
    Extension(caller): Extension<Caller>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Model>, ApiError> {
    let Path(id) = id.map_err(|_| models.unknown_model(&caller))?;
    let spec = Some(models.describe(&caller, Some(&id))?).filter(|spec| spec.has_name(&id));
    let spec = spec.ok_or_else(|| models.unknown_model(&caller))?;
    Ok(Json(describe(&spec, &id, started)))
}

fn describe(spec: &ModelSpec, id: &str, created: i64) -> Model {
    Model {
        id: id.into(),
        object: "model",
        created,
        owned_by: "slabserve",
        max_model_len: spec.limits.max_sequence_tokens,
        task: spec.task_name(),
        parent: spec.adapters.iter().any(|name| name == id).then(|| spec.name.clone()),
    }
}

/// A model that is not loaded has empty pools.
pub async fn pool(
    State(models): State<Arc<ModelRegistry>>,
    parameters: Parameters,
) -> Json<telemetry::PoolMap> {
    let specs = models.specs().unwrap_or_default();
    let spec =
        specs.iter().find(|it| query::model(&parameters).is_none_or(|name| it.has_name(name)));
    Json(spec.and_then(|spec| telemetry::pool_map(&spec.name)).unwrap_or_default())
}

pub async fn metrics(
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    caller: Option<Extension<Caller>>,
    headers: HeaderMap,
) -> impl IntoResponse {
    let mut page = telemetry::render();
    if !(is_local(peer, &headers) || caller.is_some_and(|caller| caller.tenant.is_admin)) {
        page = telemetry::sum_over_tenants(&page);
    }
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page)
}

/// A proxy on this machine calls from loopback too, but on behalf of another client.
fn is_local(peer: SocketAddr, headers: &HeaderMap) -> bool {
    let mut proxy_headers = ["forwarded", "x-forwarded-for", "x-real-ip"].into_iter();
    peer.ip().to_canonical().is_loopback() && !proxy_headers.any(|it| headers.contains_key(it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_peer_on_loopback_is_local() {
        let peers =
            ["127.0.0.1:1", "[::1]:1", "[::ffff:127.0.0.1]:1", "192.0.2.1:1", "[fd00::1]:1"];
        let verdicts = peers.map(|peer| is_local(peer.parse().unwrap(), &HeaderMap::new()));
        assert_eq!(verdicts, [true, true, true, false, false]);
    }
}
