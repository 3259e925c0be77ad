//! Runs an OpenAI route: one reply for each prompt, sent whole or as server-sent events.

use axum::Json;
use axum::extract::State;
use axum::response::sse::{Event as Frame, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::future::try_join_all;
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;

use super::body::JsonBody;
use super::error::ApiError;
use super::options::{self, LogprobsWish, StreamOptions};
use super::unsupported::refuse_unsupported;
use crate::request::{Event, Failure, FinishReason, Output, Prompt, Usage};
use crate::service::{Gate, Reply, offload};

/// All that differs between the routes.
pub trait Route: 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    /// A choice, apart from its index and finish reason.
    type Content: Serialize;

    fn parse(body: &JsonBody) -> Result<(Vec<Prompt>, LogprobsWish), Failure>;

    fn whole(output: Output) -> Self::Content;

    /// What a streamed choice starts with, if anything.
    fn opening() -> Option<Self::Content>;

    fn delta(output: Output) -> Self::Content;
}

/// When a client leaves, the server drops this future or its stream, and with them the replies.
pub async fn generate<R: Route>(
    State(gate): State<Gate>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let service = gate.service()?;
    let (prompts, (options, streaming)) = offload(move || {
        body.check_value_count()?;
        refuse_unsupported(&body)?;
        let (prompts, logprobs) = R::parse(&body)?;
        Ok((prompts, options::parse(&body, logprobs)?))
    })
    .await?;
    let replies = service.generate_all(prompts, &options).await?;

    let header = Header {
        id: format!("{}-{:032x}", R::ID_PREFIX, rand::random::<u128>()),
        object: if streaming.is_some() { R::CHUNK_OBJECT } else { R::OBJECT },
        created: super::unix_time(),
        model: service.model_name().to_owned(),
    };
    match streaming {
        Some(options) => Ok(Sse::new(frames::<R>(header, replies, options)).into_response()),
        None => whole::<R>(header, replies).await,
    }
}

async fn whole<R: Route>(header: Header, replies: Vec<Reply>) -> Result<Response, ApiError> {
    let completions = try_join_all(replies.into_iter().map(Reply::complete)).await?;
    let usage: Usage = completions.iter().map(|done| done.ending.usage).sum();
    let choices = completions.into_iter().enumerate();
    let choices: Vec<_> = choices
        .map(|(index, done)| Choice::new(index, R::whole(done.output), Some(done.ending.reason)))
        .collect();
    let usage = Some(Some(usage.into()));
    Ok(Json(Envelope { header: &header, choices: &choices, usage }).into_response())
}

type Encoded = Result<Frame, axum::Error>;

fn frames<R: Route>(
    header: Header,
    replies: Vec<Reply>,
    options: StreamOptions,
) -> impl Stream<Item = Encoded> {
    let chunker = Chunker { header, options, usages: vec![None; replies.len()] };
    let indexed = replies.into_iter().enumerate();
    let events = stream::select_all(indexed.map(|(at, reply)| reply.map(move |event| (at, event))));
    let batches = stream::unfold(Some((events, chunker)), |state| async {
        let (mut events, mut chunker) = state?;
        let Some((index, event)) = events.next().await else {
            return Some((chunker.closing(), None));
        };
        let frames = match event {
            Event::Output(output, usage) => chunker.choice::<R>(index, output, None, usage),
            Event::Finished(crate::request::Ending { reason, usage, .. }) => {
                chunker.choice::<R>(index, Output::default(), Some(reason), usage)
            }
            // No `[DONE]` follows, so that no client takes the reply for complete.
            Event::Failed(failure) => {
                let error = Frame::default().json_data(ApiError::from(failure).to_json());
                return Some((vec![error], None));
            }
        };
        Some((frames, Some((events, chunker))))
    });
    batches.flat_map(stream::iter)
}

struct Chunker {
    header: Header,
    options: StreamOptions,
    /// For each choice, once it has begun.
    usages: Vec<Option<Usage>>,
}

impl Chunker {
    fn choice<R: Route>(
        &mut self,
        index: usize,
        output: Output,
        reason: Option<FinishReason>,
        usage: Usage,
    ) -> Vec<Encoded> {
        // The opening waits for the first token, because load tools time the first chunk.
        let is_first = self.usages[index].replace(usage).is_none();
        let opening = if is_first { R::opening() } else { None };
        let opening = opening.map(|content| Choice::new(index, content, None));
        let choices = opening.into_iter().chain([Choice::new(index, R::delta(output), reason)]);
        choices.map(|choice| self.chunk(&[choice], self.options.usage_on_every_chunk())).collect()
    }

    fn closing(&self) -> Vec<Encoded> {
        let usage = self.options.usage_at_end().then(|| self.chunk::<()>(&[], true));
        usage.into_iter().chain([Ok(Frame::default().data("[DONE]"))]).collect()
    }

    fn chunk<C: Serialize>(&self, choices: &[Choice<C>], with_usage: bool) -> Encoded {
        let usage = with_usage.then(|| self.usages.iter().flatten().copied().sum::<Usage>().into());
        let usage = (with_usage || self.options.usage_at_end()).then_some(usage);
        Frame::default().json_data(Envelope { header: &self.header, choices, usage })
    }
}

#[derive(Serialize)]
struct Envelope<'a, C> {
    #[serde(flatten)]
    header: &'a Header,
    choices: &'a [Choice<C>],
    /// Absent, `null` while the totals are still to come, or the totals.
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Option<WireUsage>>,
}

/// The same on every chunk of a stream.
#[derive(Serialize)]
struct Header {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
}

#[derive(Serialize)]
struct Choice<C> {
    index: usize,
    #[serde(flatten)]
    content: C,
    finish_reason: Option<&'static str>,
}

impl<C> Choice<C> {
    fn new(index: usize, content: C, reason: Option<FinishReason>) -> Self {
        Self { index, content, finish_reason: reason.map(FinishReason::as_str) }
    }
}

#[derive(Serialize)]
struct WireUsage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
}

#[derive(Serialize)]
struct PromptDetails {
    cached_tokens: usize,
}

impl From<Usage> for WireUsage {
    fn from(usage: Usage) -> Self {
        let Usage { prompt_tokens, cached_tokens, completion_tokens } = usage;
        Self {
            prompt_tokens,
            completion_tokens,
            total_tokens: usage.total_tokens(),
            prompt_tokens_details: PromptDetails { cached_tokens },
        }
    }
}
