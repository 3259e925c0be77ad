//! Every route. The router and the OpenAPI document are both built from this list.

use axum::handler::Handler;
use axum::response::Response;
use axum::routing::{MethodRouter, delete, get, post};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};

use super::anthropic::{self, Messages};
use super::dialect::Dialect;
use super::error::{ApiError, ErrorBody};
use super::job::Job;
use super::llama_server::{RawCompletion, props, slots, text};
use super::openai::responses::{self, stored};
use super::openai::{self, ChatCompletion, Choices, Responses, TextCompletion, embeddings};
use super::openapi::{self, Describe, describe};
use super::{Shared, page, query, rerank, respond, status, usage};
use crate::telemetry::PoolMap;

const STORED_RESPONSE: &[&str] = &["/v1/responses/{id}", "/responses/{id}"];

#[rustfmt::skip]
pub fn all() -> Vec<Route> {
    vec![
        // OpenAI.
        Route::generating::<Choices<ChatCompletion>>(&["/v1/chat/completions", "/chat/completions"])
            .summary("Answer a chat"),
        Route::generating::<Choices<TextCompletion>>(&["/v1/completions"])
            .summary("Continue raw prompts"),
        Route::generating::<Responses>(&["/v1/responses", "/responses"])
            .summary("Answer a list of items"),
        Route::get(STORED_RESPONSE, stored::retrieve)
            .giving::<responses::Response>().summary("Give a stored response"),
        Route::new("delete", STORED_RESPONSE, delete(stored::delete))
            .giving::<stored::DeletedResponse>().summary("Delete a stored response"),
        Route::get(&["/v1/responses/{id}/input_items", "/responses/{id}/input_items"], stored::input_items)
            .giving::<stored::ItemList>().summary("List the input of a stored response"),
        Route::post(&["/v1/embeddings"], embeddings::embed, embeddings::FIELDS)
            .giving::<embeddings::Embeddings>().summary("Turn texts into vectors"),
        Route::get(&["/v1/models", "/models"], status::models)
            .giving::<status::Models>().summary("List the models and their adapters"),
        Route::get(&["/v1/models/{*id}"], status::model)
            .giving::<status::Model>().summary("Describe a model or an adapter"),
        // Cohere and Jina.
        Route::post(&["/v1/rerank", "/rerank", "/v2/rerank"], rerank::rerank, rerank::FIELDS)
            .giving::<rerank::Ranking>().summary("Order documents by how well they match a query"),
        // Anthropic.
        Route::generating::<Messages>(&["/v1/messages"])
            .summary("Answer a chat in Anthropic's API"),
        Route::post(&["/v1/messages/count_tokens"], anthropic::count_tokens, anthropic::CHAT_FIELDS)
            .giving::<anthropic::TokenCount>().failing_as::<anthropic::MessagesError>()
            .summary("Count the tokens of a chat"),
        // llama-server.
        Route::generating::<RawCompletion>(&["/completion", "/completions"])
            .summary("Continue raw prompts in llama-server's API"),
        Route::post(&["/tokenize"], text::tokenize, &[describe::<text::TokenizeFields>])
            .giving::<text::Tokenized>().summary("Turn text into tokens"),
        Route::post(&["/detokenize"], text::detokenize, &[describe::<text::DetokenizeFields>])
            .giving::<text::Detokenized>().summary("Turn tokens into text"),
        Route::post(&["/apply-template"], text::apply_template, openai::CHAT_FIELDS)
            .giving::<text::Rendered>().summary("Render a chat as its prompt"),
        Route::get(&["/props"], props::props).taking(&[query::MODEL])
            .giving::<props::Props>().summary("Report the defaults and the chat template"),
        Route::get(&["/slots"], slots::slots).taking(&[query::MODEL])
            .giving::<Vec<slots::Slot>>().summary("Count the tokens of the open replies"),
        // The server itself.
        Route::get(&["/v1/usage"], usage::usage).taking(usage::PARAMETERS)
            .giving::<usage::UsageList>().summary("Report what was used, by day, tenant and model"),
        Route::get(&["/health", "/v1/health"], status::health).public()
            .giving::<status::Health>().summary("Say whether requests are welcome"),
        Route::get(&["/metrics"], status::metrics).public()
            .summary("Report metrics in Prometheus's format"),
        Route::get(&["/pool"], status::pool).public().taking(&[query::MODEL])
            .giving::<PoolMap>().summary("Map the blocks and the state slots"),
        Route::get(&["/", "/page.css", "/page.js"], page::serve).public()
            .summary("Show the pools, the load and a chat box"),
        Route::get(&["/openapi.json"], openapi::serve).public()
            .giving::<Map<String, Value>>().summary("Describe every route"),
    ]
}

pub struct Route {
    pub method: &'static str,
    pub paths: &'static [&'static str],
    pub handler: MethodRouter<Shared>,
    pub summary: &'static str,
    /// The name and meaning of each parameter in the query.
    pub parameters: &'static [(&'static str, &'static str)],
    /// The request body's schema is the combination of these types.
    pub request: Vec<Describe>,
    /// The response schema. If unset, the reply is plain text.
    pub reply: Option<Describe>,
    pub events: Option<Describe>,
    pub error: Describe,
    /// How to refuse a call that has no valid key. If unset, the route needs no key.
    pub refuse: Option<fn(ApiError) -> Response>,
}

impl Route {
    fn get<T: 'static>(paths: &'static [&'static str], handler: impl Handler<T, Shared>) -> Self {
        Self::new("get", paths, get(handler))
    }

    fn post<T: 'static>(
        paths: &'static [&'static str],
        handler: impl Handler<T, Shared>,
        request: &[Describe],
    ) -> Self {
        Self { request: request.to_vec(), ..Self::new("post", paths, post(handler)) }
    }

    fn generating<D: Dialect>(paths: &'static [&'static str]) -> Self {
        let route = Self::post(paths, respond::generate::<D>, &[D::FIELDS, Job::FIELDS].concat());
        let route = route.giving::<D::Whole>().failing_as::<D::Error>();
        Self { events: Some(describe::<D::Chunk>), ..route }
    }

    fn new(
        method: &'static str,
        paths: &'static [&'static str],
        handler: MethodRouter<Shared>,
    ) -> Self {
        let (request, reply, events, error) = (Vec::new(), None, None, describe::<ErrorBody>);
        let refuse = Some(ApiError::into_response_as::<ErrorBody> as _);
        Self {
            method,
            paths,
            handler,
            summary: "",
            parameters: &[],
            request,
            reply,
            events,
            error,
            refuse,
        }
    }

    fn public(self) -> Self {
        Self { refuse: None, ..self }
    }

    fn summary(self, summary: &'static str) -> Self {
        Self { summary, ..self }
    }

    fn taking(self, parameters: &'static [(&'static str, &'static str)]) -> Self {
        Self { parameters, ..self }
    }

    fn giving<Reply: JsonSchema>(self) -> Self {
        Self { reply: Some(describe::<Reply>), ..self }
    }

    fn failing_as<Error: Serialize + JsonSchema + From<ApiError>>(self) -> Self {
        Self { error: describe::<Error>, refuse: Some(ApiError::into_response_as::<Error>), ..self }
    }
}
