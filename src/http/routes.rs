//! Every route. The router and the OpenAPI document are both built from this list.

use axum::handler::Handler;
use axum::routing::{MethodRouter, get, post};
use schemars::JsonSchema;
use serde_json::{Map, Value};

use super::anthropic::{self, Messages};
use super::dialect::Dialect;
use super::error::ErrorBody;
use super::job::Job;
use super::llama_server::{RawCompletion, props, slots, text};
use super::openai::{self, ChatCompletion, Choices, Responses, TextCompletion};
use super::openapi::{self, Describe, describe};
use super::{Shared, respond, status};

#[rustfmt::skip]
pub fn all() -> Vec<Route> {
    vec![
        // OpenAI.
        Route::generating::<Choices<ChatCompletion>>(&["/v1/chat/completions", "/chat/completions"])
            .summary("Answer a chat"),
        Route::generating::<Choices<TextCompletion>>(&["/v1/completions"])
            .summary("Continue raw prompts"),
        Route::generating::<Responses>(&["/v1/responses", "/responses"])
            .summary("Answer a list of items, keeping no state"),
        Route::get(&["/v1/models", "/models"], status::models)
            .giving::<status::Models>().summary("List the model"),
        Route::get(&["/v1/models/{*id}"], status::model)
            .giving::<status::Model>().summary("Describe the model"),
        // Anthropic.
        Route::generating::<Messages>(&["/v1/messages"])
            .summary("Answer a chat in Anthropic's dialect"),
        Route::post(&["/v1/messages/count_tokens"], anthropic::count_tokens, anthropic::CHAT_FIELDS)
            .giving::<anthropic::TokenCount>().failing_as::<anthropic::MessagesError>()
            .summary("Count the tokens of a chat"),
        // llama-server.
        Route::generating::<RawCompletion>(&["/completion", "/completions"])
            .summary("Continue raw prompts in llama-server's dialect"),
        Route::post(&["/tokenize"], text::tokenize, &[describe::<text::TokenizeFields>])
            .giving::<text::Tokenized>().summary("Turn text into tokens"),
        Route::post(&["/detokenize"], text::detokenize, &[describe::<text::DetokenizeFields>])
            .giving::<text::Detokenized>().summary("Turn tokens into text"),
        Route::post(&["/apply-template"], text::apply_template, openai::CHAT_FIELDS)
            .giving::<text::Rendered>().summary("Render a chat as its prompt"),
        Route::get(&["/props"], props::props)
            .giving::<props::Props>().summary("Report the defaults and the chat template"),
        Route::get(&["/slots"], slots::slots)
            .giving::<Vec<slots::Slot>>().summary("Count the tokens of the open replies"),
        // The server itself.
        Route::get(&["/health", "/v1/health"], status::health)
            .giving::<status::Health>().summary("Say whether requests are welcome"),
        Route::get(&["/metrics"], status::metrics)
            .summary("Report metrics in Prometheus's format"),
        Route::get(&["/openapi.json"], openapi::serve)
            .giving::<Map<String, Value>>().summary("Describe every route"),
    ]
}

pub struct Route {
    pub method: &'static str,
    pub paths: &'static [&'static str],
    pub handler: MethodRouter<Shared>,
    pub summary: &'static str,
    /// The body is all of these at once.
    pub request: Vec<Describe>,
    /// Unset, the reply is plain text.
    pub reply: Option<Describe>,
    pub events: Option<Describe>,
    pub error: Describe,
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
        Self { method, paths, handler, summary: "", request, reply, events, error }
    }

    fn summary(self, summary: &'static str) -> Self {
        Self { summary, ..self }
    }

    fn giving<Reply: JsonSchema>(self) -> Self {
        Self { reply: Some(describe::<Reply>), ..self }
    }

    fn failing_as<Error: JsonSchema>(self) -> Self {
        Self { error: describe::<Error>, ..self }
    }
}
