//! Between the generated messages and the daemon's own types.

use tonic::Status;

use super::proto;
use crate::request::{
    Candidate, Completion, Event, Failure, Message, Output, Prompt, ReplyOptions, Role,
    SamplingOptions, TokenLogprobs, Usage,
};

pub fn prompt_and_options(
    request: proto::GenerateRequest,
) -> Result<(Prompt, ReplyOptions), Failure> {
    let proto::GenerateRequest { prompt, prompt_ids, messages, .. } = request;
    let prompt = match (prompt, prompt_ids.is_empty(), messages.is_empty()) {
        (Some(text), true, true) => Prompt::Text(text),
        (None, false, true) => Prompt::Tokens(prompt_ids),
        (None, true, false) => Prompt::Chat(
            messages.into_iter().enumerate().map(message).collect::<Result<Vec<_>, _>>()?.into(),
        ),
        _ => {
            let problem = "set exactly one of prompt, prompt_ids and messages";
            return Err(Failure::invalid("prompt", problem));
        }
    };
    let options = ReplyOptions {
        sampling: request.sampling.unwrap_or_default().into(),
        max_tokens: request.max_tokens.map(|limit| limit as usize),
        stop: request.stop,
        ignore_eos: request.ignore_eos,
        cache_salt: request.cache_salt,
        ..ReplyOptions::default()
    };
    Ok((prompt, options))
}

fn message((index, message): (usize, proto::Message)) -> Result<Message, Failure> {
    Ok(Message::new(Role::of_message(index, &message.role)?, message.content))
}

impl From<proto::Sampling> for SamplingOptions {
    /// Names every field on both sides, so that one added to either alone does not compile.
    fn from(sampling: proto::Sampling) -> Self {
        let proto::Sampling { temperature, top_k, top_p, min_p, seed, n_probs } = sampling;
        Self {
            temperature,
            top_k,
            top_p,
            min_p,
            seed,
            n_probs: n_probs.map(|n| n as usize),
            ..Self::default()
        }
    }
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        let message = failure.to_string();
        match failure {
            Failure::Invalid { .. } => Self::invalid_argument(message),
            Failure::QueueFull { .. } => Self::resource_exhausted(message),
            Failure::Unavailable(_) => Self::unavailable(message),
            Failure::Internal(_) => Self::internal(message),
        }
    }
}

impl TryFrom<Event> for proto::GenerateResponse {
    type Error = Status;

    fn try_from(event: Event) -> Result<Self, Status> {
        match event {
            Event::Output(output, _) => Ok(output.into()),
            Event::Finished(ending) => Ok(Completion { output: Output::default(), ending }.into()),
            Event::Failed(failure) => Err(failure.into()),
        }
    }
}

impl From<Completion> for proto::GenerateResponse {
    fn from(Completion { output, ending }: Completion) -> Self {
        let crate::request::Ending { reason, usage, .. } = ending;
        Self { finish_reason: reason.as_str().into(), usage: Some(usage.into()), ..output.into() }
    }
}

impl From<Output> for proto::GenerateResponse {
    fn from(Output { text, token_ids, logprobs, .. }: Output) -> Self {
        let logprobs = logprobs.into_iter().map(Into::into).collect();
        Self { text, token_ids, logprobs, ..Self::default() }
    }
}

impl From<TokenLogprobs> for proto::TokenLogprobs {
    fn from(TokenLogprobs { chosen, top, .. }: TokenLogprobs) -> Self {
        Self { chosen: Some(chosen.into()), top: top.into_iter().map(Into::into).collect() }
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

pub fn count(tokens: usize) -> u32 {
    tokens.try_into().unwrap_or(u32::MAX)
}
