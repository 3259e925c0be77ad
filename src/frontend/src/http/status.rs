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
use crate::service::{Caller, ModelRegistry, Service};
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
    // Probes understand only 200 and 503, whatever kind of failure the engine reports.
    models.health().map_err(|failure| ApiError::unavailable(failure.to_string()))?;
    Ok(Json(Health { status: "ok" }))
}

/// Lists the model, and then its adapters.
pub async fn models(State(shared): State<Shared>) -> Result<Json<Models>, ApiError> {
    let service = shared.models.resolve(None)?;
    let adapters = service.adapter_names().iter().map(String::as_str);
    let names = [service.model_name()].into_iter().chain(adapters);
    let data = names.map(|name| describe(&service, name, shared.started)).collect();
    Ok(Json(Models { object: "list", data }))
}

pub async fn model(
    State(shared): State<Shared>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Model>, ApiError> {
    let service = shared.models.resolve(None)?;
    let id = id.ok().filter(|id| service.has_name(id)).ok_or_else(|| service.unknown_model())?;
    Ok(Json(describe(&service, &id, shared.started)))
}

fn describe(service: &Service, id: &str, created: i64) -> Model {
    let is_adapter = service.adapter_names().iter().any(|name| name == id);
    Model {
        id: id.into(),
        object: "model",
        created,
        owned_by: "slabserve",
        max_model_len: service.limits().max_sequence_tokens,
        parent: is_adapter.then(|| service.model_name().into()),
    }
}

pub async fn pool() -> Json<telemetry::PoolMap> {
    Json(telemetry::pool_map())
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
