//! Anthropic's API: `POST /v1/messages` and `/v1/messages/count_tokens`.

mod conversation;
mod error;
mod reply;
mod request;

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
pub use error::MessagesError;
use reply::{MessageEvent, MessageReply, Stop};
pub use request::CHAT_FIELDS;
use request::{read_chat, read_job};
use schemars::JsonSchema;
use serde::Serialize;

use super::blocks::{Blocks, Change};
use super::body::{JsonBody, RawBody};
use super::dialect::Dialect;
use super::error::ApiError;
use super::job::Job;
use super::openapi::Describe;
use super::sse::{self, Frame};
use crate::request::{Ending, Failure, Output, Task, Usage};
use crate::service::{Caller, ModelRegistry, Reply, Service};

pub struct Messages {
    model: String,
    has_started: bool,
    blocks: Blocks,
}

impl Dialect for Messages {
    const FIELDS: &[Describe] = request::JOB_FIELDS;
    const HAS_CHOICES: bool = false;

    type Whole = MessageReply;
    type Chunk = MessageEvent;
    type Error = MessagesError;

    fn read(body: &JsonBody, service: &Service) -> Result<(Job, Self), Failure> {
        let job = read_job(body)?;
        let model = service.name_for(&job.options).to_owned();
        Ok((job, Self { model, has_started: false, blocks: Blocks::default() }))
    }

    async fn whole(mut self, mut replies: Vec<Reply>) -> Result<MessageReply, Failure> {
        let mut blocks = Vec::new();
        let gather = |output| {
            blocks.extend(self.blocks.push(output).into_iter().filter_map(Change::into_closed));
        };
        let ending = replies.remove(0).for_each_output(gather).await?;
        blocks.extend(self.blocks.close().and_then(Change::into_closed));
        Ok(MessageReply::new(self.model, blocks, Stop::of(&ending), ending.usage))
    }

    fn output(&mut self, _: usize, output: Output, usage: Usage) -> Vec<Frame> {
        let changes = self.blocks.push(output);
        self.send(usage, changes.into_iter().flat_map(MessageEvent::of))
    }

    fn finished(&mut self, _: usize, ending: Ending) -> Vec<Frame> {
        let closed = self.blocks.close().into_iter().flat_map(MessageEvent::of);
        let totals =
            MessageEvent::MessageDelta { delta: Stop::of(&ending), usage: ending.usage.into() };
        self.send(ending.usage, closed.chain([totals, MessageEvent::MessageStop]))
    }

    fn failed(self, error: ApiError) -> Vec<Frame> {
        vec![sse::named(&MessagesError::from(error))]
    }
}

impl Messages {
    /// The start waits for the first token, because only then is the number of cached tokens known.
    fn send(&mut self, usage: Usage, events: impl Iterator<Item = MessageEvent>) -> Vec<Frame> {
        let start = (!self.has_started).then(|| MessageEvent::MessageStart {
            message: MessageReply::new(self.model.clone(), Vec::new(), Stop::default(), usage),
        });
        self.has_started = true;
        start.into_iter().chain(events).map(|event| sse::named(&event)).collect()
    }
}

#[derive(Serialize, JsonSchema)]
pub struct TokenCount {
    input_tokens: usize,
}

pub async fn count_tokens(
    State(models): State<Arc<ModelRegistry>>,
    Extension(caller): Extension<Caller>,
    body: Result<RawBody, ApiError>,
) -> Response {
    let counted = async {
        models.check_loaded()?;
        let (service, (chat, _)) =
            body?.read(models, Some(Task::Generate), |body, _| read_chat(body)).await?;
        let input_tokens = service.count_tokens(&caller, chat).await?;
        Ok(Json(TokenCount { input_tokens }).into_response())
    };
    counted.await.unwrap_or_else(ApiError::into_response_as::<MessagesError>)
}
