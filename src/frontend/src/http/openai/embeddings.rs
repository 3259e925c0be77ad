//! `POST /v1/embeddings`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::http::body::{JsonBody, RawBody};
use crate::http::error::ApiError;
use crate::http::fields::{
    PoolingFields, PoolingUsage, PromptList, TextOrList, not_one_of, required,
};
use crate::http::openapi::{Describe, describe};
use crate::request::{EmbedRequest, EmbeddingInput, Failure, Pooled, Task, optional_whole};
use crate::service::{Caller, ModelRegistry};

const SHORT_REPLY_VECTORS: usize = 16;

pub const FIELDS: &[Describe] = &[describe::<EmbeddingFields>, describe::<PoolingFields>];

#[derive(Deserialize, JsonSchema)]
struct EmbeddingFields {
    #[schemars(required)]
    input: Option<TextOrList<PromptList>>,
    /// "float", or "base64" for little-endian f32
    encoding_format: Option<String>,
    /// Keep only this many of each vector's first values
    #[serde(default, deserialize_with = "optional_whole")]
    dimensions: Option<usize>,
    /// One of the prompts in the model's config_sentence_transformers.json, such as "query"
    prompt_name: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Embeddings {
    object: &'static str,
    data: Vec<Embedding>,
    model: String,
    usage: PoolingUsage,
}

#[derive(Serialize, JsonSchema)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

pub async fn embed(
    State(models): State<Arc<ModelRegistry>>,
    Extension(caller): Extension<Caller>,
    body: RawBody,
) -> Result<Response, ApiError> {
    let (service, (request, is_base64)) =
        body.read(models, Some(Task::Embed), |body, _| read(body)).await?;
    let Pooled { items, usage } = service.embed(&caller, request).await?;
    let embedding = move |(index, values): (usize, Vec<f32>)| {
        let bytes = || Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
        let embedding = match is_base64 {
            true => Vector::Base64(BASE64_STANDARD.encode(bytes())),
            false => Vector::Floats(values),
        };
        Embedding { object: "embedding", index, embedding }
    };
    let model = service.model_name().into();
    let is_long = items.len() > SHORT_REPLY_VECTORS;
    // Writing millions of numbers would hold up other requests' streams.
    let write = move || {
        let data = items.into_iter().enumerate().map(embedding).collect();
        Ok(Json(Embeddings { object: "list", data, model, usage: usage.into() }).into_response())
    };
    Ok(if is_long { caller.offload_long(write).await } else { caller.offload(write).await }?)
}

fn read(body: &JsonBody) -> Result<(EmbedRequest, bool), Failure> {
    let EmbeddingFields { input, encoding_format, dimensions, prompt_name } = body.parse()?;
    let is_base64 = match encoding_format.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(other) => return Err(not_one_of("encoding_format", "\"float\" or \"base64\"", other)),
    };
    let inputs =
        required("input", input)?.into_prompts(EmbeddingInput::Text, EmbeddingInput::Tokens);
    let options = body.parse::<PoolingFields>()?.options()?;
    Ok((EmbedRequest { inputs, dimensions, prompt_name, options }, is_base64))
}
