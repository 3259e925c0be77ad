//! The routes under `/v1/responses/{id}`.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::stream;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::store::Entry;
use crate::http::Shared;
use crate::http::error::ApiError;
use crate::request::Failure;
use crate::service::Caller;

const DEFAULT_PAGE: usize = 20;
const MAX_PAGE: usize = 100;

#[derive(Deserialize)]
pub struct RetrieveQuery {
    stream: Option<String>,
}

#[derive(Deserialize)]
pub struct ListQuery {
    after: Option<String>,
    limit: Option<usize>,
    order: Option<Order>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    Desc,
}

#[derive(Serialize, JsonSchema)]
pub struct DeletedResponse {
    id: String,
    object: &'static str,
    deleted: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct ItemList {
    object: &'static str,
    first_id: Option<String>,
    last_id: Option<String>,
    has_more: bool,
    data: Vec<Map<String, Value>>,
}

pub async fn retrieve(
    State(shared): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    query: Result<Query<RetrieveQuery>, QueryRejection>,
) -> Result<Response, ApiError> {
    if query.map_err(bad_query)?.stream.as_ref().is_some_and(|stream| stream != "false") {
        return Err(Failure::invalid("stream", "a stored response cannot be streamed").into());
    }
    Ok(json(find(&shared, &caller, &id)?.response.clone().unwrap_or_default().into()))
}

pub async fn delete(
    State(shared): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Json<DeletedResponse>, ApiError> {
    shared.responses.remove(caller.key_scope(), &id).ok_or_else(|| not_stored("id"))?;
    Ok(Json(DeletedResponse { id, object: "response", deleted: true }))
}

pub async fn input_items(
    State(shared): State<Shared>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    query: Result<Query<ListQuery>, QueryRejection>,
) -> Result<Response, ApiError> {
    let Query(ListQuery { after, limit, order }) = query.map_err(bad_query)?;
    let limit = limit.unwrap_or(DEFAULT_PAGE);
    if !(1..=MAX_PAGE).contains(&limit) {
        let problem = format!("must be between 1 and {MAX_PAGE}, not {limit}");
        return Err(Failure::invalid("limit", problem).into());
    }
    let entry = find(&shared, &caller, &id)?;
    let mut items = Vec::from_iter(&entry.input);
    if order != Some(Order::Asc) {
        items.reverse();
    }
    // The last match, so that paging ends even if a client gave two items one id.
    let start = after.map(|after| items.iter().rposition(|item| item.id == after));
    let start = start.map_or(Some(0), |at| Some(at? + 1)).ok_or_else(|| not_stored("after"))?;
    let page = &items[start..items.len().min(start + limit)];
    let list = ItemList {
        object: "list",
        first_id: page.first().map(|item| item.id.clone()),
        last_id: page.last().map(|item| item.id.clone()),
        has_more: start + limit < items.len(),
        data: Vec::new(),
    };

    // Items may be large, so the store's own bytes are sent, between the brackets of `data`.
    let mut head = super::history::to_bytes(&list);
    let tail = head.split_off(head.len() - "]}".len());
    let separated = page.iter().flat_map(|item| [Bytes::from_static(b","), item.json.clone()]);
    let chunks = Vec::from_iter([head].into_iter().chain(separated.skip(1)).chain([tail]));
    Ok(json(Body::from_stream(stream::iter(chunks.into_iter().map(Ok::<_, Infallible>)))))
}

/// Another caller's id gets the same answer as one that never was.
pub fn not_stored(field: &str) -> ApiError {
    let message = format!(
        "{field}: nothing is stored under this id. It may have had `store: false`, or have passed \
         --response-store-seconds or --response-store-size"
    );
    let mut error = ApiError::new(StatusCode::NOT_FOUND, message);
    error.param = Some(field.into());
    error
}

fn find(shared: &Shared, caller: &Caller, id: &str) -> Result<Arc<Entry>, ApiError> {
    shared.responses.get(caller.key_scope(), id).ok_or_else(|| not_stored("id"))
}

fn bad_query(rejection: QueryRejection) -> Failure {
    Failure::invalid("query", rejection.body_text())
}

fn json(body: Body) -> Response {
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}
