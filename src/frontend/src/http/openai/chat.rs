//! `POST /v1/chat/completions`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::chat_calls::{ChatCalls, NewCall};
use super::choices::{CompletionKind, StreamFields};
use super::conversation::{ConversationFields, custom_tool_names, read_chat};
use crate::http::body::JsonBody;
use crate::http::fields::{TemplateFields, ThinkingFields};
use crate::http::job::Job;
use crate::http::logprobs::{Position, positions};
use crate::http::openapi::{Describe, describe};
use crate::request::{Failure, Output, TokenLogprobs, optional_whole};
use crate::service::Service;

const ROLE: &str = "assistant";

pub struct ChatCompletion {
    calls: ChatCalls,
}

#[derive(Deserialize, JsonSchema)]
struct LogprobsFields {
    logprobs: Option<bool>,
    #[serde(default, deserialize_with = "optional_whole")]
    top_logprobs: Option<usize>,
}

impl CompletionKind for ChatCompletion {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const FIELDS: &[Describe] = &[
        describe::<ConversationFields>,
        describe::<TemplateFields>,
        describe::<ThinkingFields>,
        describe::<LogprobsFields>,
        describe::<StreamFields>,
    ];

    type Whole = ChatReply;
    type Delta = ChatDelta;

    fn read(body: &JsonBody, _: &Service) -> Result<(Job, Self), Failure> {
        let (chat, ignored) = read_chat(body)?;
        let mut job = Job::of_chat(body, chat, ignored)?;
        let LogprobsFields { logprobs, top_logprobs } = body.parse()?;
        match logprobs.or(top_logprobs.map(|count| count > 0)) {
            Some(true) => job.report_logprobs("top_logprobs", top_logprobs.unwrap_or(0))?,
            Some(false) => job.options.without_logprobs = job.options.sampling.n_probs.is_none(),
            None => {}
        }
        Ok((job, Self { calls: ChatCalls::new(custom_tool_names(body)?) }))
    }

    fn whole(&self, output: Output) -> ChatReply {
        let Output { reasoning, text, calls, logprobs, .. } = output;
        let content = (!text.is_empty() || calls.is_empty()).then_some(text);
        let message = Turn {
            role: Some(ROLE),
            content: Some(content),
            reasoning_content: reasoning,
            tool_calls: self.calls.whole(calls),
        };
        ChatReply { message, logprobs: ChatLogprobs::of(logprobs) }
    }

    fn opening() -> Option<ChatDelta> {
        let content = Some(Some(String::new()));
        let delta = Turn { role: Some(ROLE), content, ..Turn::default() };
        Some(ChatDelta { delta, logprobs: None })
    }

    fn delta(&mut self, choice: usize, output: Output) -> ChatDelta {
        let Output { reasoning, text, calls, token_ids, logprobs, .. } = output;
        let tool_calls = self.calls.deltas(choice, calls);
        let is_held_back = !token_ids.is_empty() && reasoning.is_empty() && tool_calls.is_empty();
        let content = (is_held_back || !text.is_empty()).then_some(Some(text));
        let delta = Turn { role: None, content, reasoning_content: reasoning, tool_calls };
        ChatDelta { delta, logprobs: ChatLogprobs::of(logprobs) }
    }

    fn last_delta(&mut self, choice: usize) -> ChatDelta {
        let tool_calls = Vec::from_iter(self.calls.finish(choice));
        ChatDelta { delta: Turn { tool_calls, ..Turn::default() }, logprobs: None }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct ChatReply {
    message: Turn,
    logprobs: Option<ChatLogprobs>,
}

#[derive(Serialize, JsonSchema)]
pub struct ChatDelta {
    delta: Turn,
    logprobs: Option<ChatLogprobs>,
}

#[derive(Default, Serialize, JsonSchema)]
struct Turn {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    /// Null in a whole reply that only calls tools
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Option<String>>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<NewCall>,
}

#[derive(Serialize, JsonSchema)]
struct ChatLogprobs {
    content: Vec<Position>,
}

impl ChatLogprobs {
    fn of(tokens: Vec<TokenLogprobs>) -> Option<Self> {
        positions(tokens).map(|content| Self { content })
    }
}
