//! Converts the service's events and failures to protobuf messages.

use tonic::Status;

use super::proto::{self, GenerateResponse};
use crate::request::{
    CallDelta, Candidate, Completion, Echo, Ending, Event, Failure, Output, Timings, TokenLogprobs,
    ToolCall, Usage,
};

/// The first choice is in the top-level fields, where a client that asked for one expects it.
pub fn whole(completions: Vec<Completion>) -> GenerateResponse {
    let usage: Usage = completions.iter().map(|it| it.ending.usage).sum();
    let mut choices: Vec<_> = (completions.into_iter().enumerate())
        .map(|(index, Completion { output, ending })| ended(open(index, output), ending))
        .collect();
    if choices.len() == 1 {
        return choices.remove(0);
    }
    let first = choices[0].clone();
    GenerateResponse { choices, usage: Some(usage.into()), ..first }
}

pub fn chunk(index: usize, event: Event) -> Result<GenerateResponse, Status> {
    match event {
        Event::Output(output, _) => Ok(open(index, output)),
        Event::Finished(ending) => Ok(ended(open(index, Output::default()), ending)),
        Event::Failed(failure) => Err(status(failure)),
    }
}

fn open(index: usize, output: Output) -> GenerateResponse {
    let Output { echo, reasoning, text, calls, token_ids, logprobs } = output;
    GenerateResponse {
        index: count(index),
        echo: echo.map(|echo| (*echo).into()),
        reasoning,
        text,
        tool_calls: each(calls),
        token_ids,
        logprobs: each(logprobs),
        ..GenerateResponse::default()
    }
}

fn ended(open: GenerateResponse, ending: Ending) -> GenerateResponse {
    let Ending { reason, stop_string, usage, timings } = ending;
    GenerateResponse {
        finish_reason: reason.as_str().into(),
        stop_string,
        usage: Some(usage.into()),
        timings: Some(timings.into()),
        ..open
    }
}

pub fn status(failure: Failure) -> Status {
    let message = failure.to_string();
    let retry_after = failure.retry_after();
    let mut status = match failure {
        Failure::Invalid { .. } => Status::invalid_argument(message),
        Failure::Unauthorized => Status::unauthenticated(message),
        Failure::Forbidden(_) => Status::permission_denied(message),
        Failure::UnknownModel { .. } => Status::not_found(message),
        Failure::QueueFull { .. }
        | Failure::TenantQueueFull { .. }
        | Failure::ImagesFull { .. }
        | Failure::BodiesFull { .. }
        | Failure::RateLimited { .. } => Status::resource_exhausted(message),
        Failure::Unavailable(_) => Status::unavailable(message),
        Failure::Internal(_) => Status::internal(message),
    };
    if let Some(seconds) = retry_after {
        status.metadata_mut().insert("retry-after", seconds.into());
    }
    status
}

impl From<Echo> for proto::Echo {
    fn from(Echo { text, token_ids, logprobs, .. }: Echo) -> Self {
        Self { text, token_ids, logprobs: each(logprobs) }
    }
}

impl From<CallDelta> for proto::ToolCall {
    fn from(CallDelta { index, call: ToolCall { id, name, arguments } }: CallDelta) -> Self {
        Self { id, name, arguments, index: count(index) }
    }
}

impl From<TokenLogprobs> for proto::TokenLogprobs {
    fn from(TokenLogprobs { chosen, top, text_offset }: TokenLogprobs) -> Self {
        Self { chosen: Some(chosen.into()), top: each(top), text_offset: count(text_offset) }
    }
}

impl From<Candidate> for proto::Candidate {
    fn from(Candidate { id, bytes, logprob }: Candidate) -> Self {
        Self { token_id: id, token: bytes, logprob }
    }
}

impl From<Usage> for proto::Usage {
    fn from(usage: Usage) -> Self {
        Self {
            prompt_tokens: count(usage.prompt_tokens),
            completion_tokens: count(usage.completion_tokens),
            total_tokens: count(usage.total_tokens()),
            cached_tokens: count(usage.cached_tokens),
        }
    }
}

impl From<Timings> for proto::Timings {
    fn from(Timings { prompt, reply }: Timings) -> Self {
        Self { prompt_seconds: prompt.as_secs_f64(), reply_seconds: reply.as_secs_f64() }
    }
}

fn each<Ours: Into<Wire>, Wire>(items: Vec<Ours>) -> Vec<Wire> {
    items.into_iter().map(Into::into).collect()
}

pub fn count(tokens: usize) -> u32 {
    tokens.try_into().unwrap_or(u32::MAX)
}
