//! `POST /tokenize`, `/detokenize` and `/apply-template`. None of them reaches the engine.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::http::body::RawBody;
use crate::http::error::ApiError;
use crate::http::fields::required;
use crate::http::fields::unsupported::refuse;
use crate::http::openai::read_chat;
use crate::request::{Task, TokenId, Whole};
use crate::service::{Caller, ModelRegistry};

#[derive(Deserialize, JsonSchema)]
pub struct TokenizeFields {
    #[schemars(required)]
    content: Option<String>,
    /// Add what the tokenizer adds to a prompt, such as BOS
    add_special: Option<bool>,
    with_pieces: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub struct Tokenized {
    tokens: Vec<WireToken>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum WireToken {
    Id(TokenId),
    Text { id: TokenId, piece: String },
    PartOfCharacter { id: TokenId, piece: Vec<u8> },
}

pub async fn tokenize(
    State(models): State<Arc<ModelRegistry>>,
    Extension(caller): Extension<Caller>,
    body: RawBody,
) -> Result<Json<Tokenized>, ApiError> {
    let fields = body.read(models, None, |body, _| {
        refuse(body, &[(&["parse_special"], &["true"])])?;
        body.parse()
    });
    let (service, TokenizeFields { content, add_special, with_pieces }) = fields.await?;
    let ids =
        service.tokenize(&caller, required("content", content)?, add_special == Some(true)).await;
    let ids = ids.map_err(|failure| failure.rename_field("text", "content"))?;
    let vocabulary = service.text().tokenizer.vocabulary();
    let with_piece = |id| match String::from_utf8(vocabulary.bytes(id).to_vec()) {
        Ok(piece) => WireToken::Text { id, piece },
        Err(error) => WireToken::PartOfCharacter { id, piece: error.into_bytes() },
    };
    let token = |id| if with_pieces == Some(true) { with_piece(id) } else { WireToken::Id(id) };
    Ok(Json(Tokenized { tokens: ids.into_iter().map(token).collect() }))
}

#[derive(Deserialize, JsonSchema)]
pub struct DetokenizeFields {
    #[schemars(with = "Vec<TokenId>")]
    tokens: Option<Vec<Whole<TokenId>>>,
}

#[derive(Serialize, JsonSchema)]
pub struct Detokenized {
    content: String,
}

pub async fn detokenize(
    State(models): State<Arc<ModelRegistry>>,
    Extension(caller): Extension<Caller>,
    body: RawBody,
) -> Result<Json<Detokenized>, ApiError> {
    let (service, DetokenizeFields { tokens }) =
        body.read(models, None, |body, _| body.parse()).await?;
    let ids = required("tokens", tokens)?.into_iter().map(|Whole(id)| id).collect();
    let content = service.detokenize(&caller, ids).await;
    let content = content.map_err(|failure| failure.rename_field("token_ids", "tokens"))?;
    Ok(Json(Detokenized { content }))
}

#[derive(Serialize, JsonSchema)]
pub struct Rendered {
    prompt: String,
}

pub async fn apply_template(
    State(models): State<Arc<ModelRegistry>>,
    Extension(caller): Extension<Caller>,
    body: RawBody,
) -> Result<Json<Rendered>, ApiError> {
    let (service, (chat, _)) =
        body.read(models, Some(Task::Generate), |body, _| read_chat(body)).await?;
    let prompt = service.render(&caller, chat).await?;
    Ok(Json(Rendered { prompt }))
}
