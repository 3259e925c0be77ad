//! `POST /v1/rerank`, in the shape that Cohere, Jina and vLLM share.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::body::{JsonBody, RawBody};
use super::error::ApiError;
use super::fields::{PoolingFields, PoolingUsage, required};
use super::new_id;
use super::openapi::{Describe, describe};
use crate::request::{Failure, Pooled, Ranked, RerankRequest, Task, optional_whole};
use crate::service::{Caller, ModelRegistry};

pub const FIELDS: &[Describe] = &[describe::<RerankFields>, describe::<PoolingFields>];

#[derive(Deserialize, JsonSchema)]
struct RerankFields {
    #[schemars(required)]
    query: Option<String>,
    #[schemars(required)]
    documents: Option<Vec<GivenDocument>>,
    /// Give only this many of the best; 0 is all
    #[serde(default, deserialize_with = "optional_whole")]
    top_n: Option<usize>,
    /// Repeat each document in its result
    return_documents: Option<bool>,
    /// Says what makes a document relevant, in place of the model's default prompt
    instruction: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be a string, or an object with `text`")]
enum GivenDocument {
    Text(String),
    Object(Document),
}

#[derive(Deserialize, Serialize, JsonSchema)]
struct Document {
    text: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Ranking {
    id: String,
    model: String,
    /// Best first
    results: Vec<RankedDocument>,
    usage: PoolingUsage,
}

#[derive(Serialize, JsonSchema)]
struct RankedDocument {
    /// The document's place in the request
    index: usize,
    /// From 0 to 1
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document>,
}

pub async fn rerank(
    State(models): State<Arc<ModelRegistry>>,
    Extension(caller): Extension<Caller>,
    body: RawBody,
) -> Result<Json<Ranking>, ApiError> {
    let (service, (request, mut returned)) =
        body.read(models, Some(Task::Score), |body, _| read(body)).await?;
    let Pooled { items, usage } = service.rerank(&caller, request).await?;
    let result = |Ranked { index, score }| RankedDocument {
        index,
        relevance_score: score,
        document: returned.get_mut(index).map(|text| Document { text: std::mem::take(text) }),
    };
    let (model, results) = (service.model_name().into(), items.into_iter().map(result).collect());
    Ok(Json(Ranking { id: new_id("rerank-"), model, results, usage: usage.into() }))
}

/// Also gives the documents that the reply repeats: all or none.
fn read(body: &JsonBody) -> Result<(RerankRequest, Vec<String>), Failure> {
    let RerankFields { query, documents, top_n, return_documents, instruction } = body.parse()?;
    let text = |(GivenDocument::Text(text) | GivenDocument::Object(Document { text }))| text;
    let request = RerankRequest {
        query: required("query", query)?,
        documents: required("documents", documents)?.into_iter().map(text).collect(),
        top_n: top_n.filter(|&count| count > 0),
        instruction,
        options: body.parse::<PoolingFields>()?.options()?,
    };
    let returned =
        if return_documents == Some(true) { request.documents.clone() } else { Vec::new() };
    Ok((request, returned))
}
