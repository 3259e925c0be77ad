//! `POST /v1/chat/completions`.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::body::{JsonBody, check_value_count};
use super::options::{LogprobsWish, logprob_count};
use super::respond::Route;
use super::text_or_list::TextOrList;
use crate::request::{
    Candidate, Failure, Message, Output, Prompt, Role, TokenLogprobs, ToolCall, optional_whole,
};

/// Where a tool call keeps its arguments.
const ARGUMENTS: &str = "/function/arguments";

pub struct Chat;

impl Route for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    type Content = Content;

    fn parse(body: &JsonBody) -> Result<(Vec<Prompt>, LogprobsWish), Failure> {
        let Fields { messages, logprobs, top_logprobs } = body.parse()?;
        let messages = messages.ok_or_else(|| Failure::invalid("messages", "is required"))?;
        let calls = messages.iter().flat_map(|message| message.tool_calls.iter().flatten());
        let arguments = calls.filter_map(|call| call.pointer(ARGUMENTS)?.as_str());
        check_value_count("messages", arguments.map(str::as_bytes))?;
        let messages = messages.into_iter().enumerate().map(|(at, message)| message.convert(at));
        let alternatives = logprob_count("top_logprobs", top_logprobs.unwrap_or(0))?;
        let logprobs = match logprobs.or(top_logprobs.map(|count| count > 0)) {
            None => LogprobsWish::Unstated,
            Some(false) => LogprobsWish::Declined,
            Some(true) => LogprobsWish::Alternatives(alternatives),
        };
        Ok((vec![Prompt::Chat(messages.collect::<Result<Vec<_>, _>>()?.into())], logprobs))
    }

    fn whole(output: Output) -> Content {
        let message = Turn { role: Some(Role::Assistant), content: Some(output.text) };
        Content::Whole { message, logprobs: Logprobs::of(output.logprobs) }
    }

    fn opening() -> Option<Content> {
        let delta = Turn { role: Some(Role::Assistant), content: Some(String::new()) };
        Some(Content::Delta { delta, logprobs: None })
    }

    fn delta(output: Output) -> Content {
        let is_empty = output == Output::default();
        let delta = Turn { role: None, content: (!is_empty).then_some(output.text) };
        Content::Delta { delta, logprobs: Logprobs::of(output.logprobs) }
    }
}

#[derive(Deserialize)]
struct Fields {
    messages: Option<Vec<WireMessage>>,
    logprobs: Option<bool>,
    #[serde(default, deserialize_with = "optional_whole")]
    top_logprobs: Option<usize>,
}

#[derive(Deserialize)]
#[serde(expecting = "a message with a role and content")]
struct WireMessage {
    role: String,
    content: Option<TextOrList<Vec<Part>>>,
    name: Option<String>,
    reasoning_content: Option<String>,
    thinking: Option<String>,
    tool_call_id: Option<String>,
    tool_calls: Option<Vec<Value>>,
}

#[derive(Deserialize)]
struct Part {
    r#type: String,
    text: Option<String>,
}

impl WireMessage {
    fn convert(self, index: usize) -> Result<Message, Failure> {
        let role = Role::of_message(index, &self.role)?;
        let content = match self.content {
            // A turn that only calls tools has no words.
            None if role == Role::Assistant => String::new(),
            None => {
                return Err(Failure::invalid(format!("messages[{index}].content"), "is required"));
            }
            Some(TextOrList::Text(text)) => text,
            Some(TextOrList::List(parts)) => join_parts(parts, index)?,
        };
        Ok(Message {
            role,
            content,
            name: self.name,
            reasoning: self.reasoning_content.or(self.thinking),
            tool_calls: self.tool_calls.into_iter().flatten().map(past_call).collect(),
            tool_call_id: self.tool_call_id,
        })
    }
}

fn join_parts(parts: Vec<Part>, message: usize) -> Result<String, Failure> {
    let texts = parts.into_iter().enumerate().map(|(at, part)| {
        let field = |name| format!("messages[{message}].content[{at}].{name}");
        if part.r#type != "text" {
            let problem = format!("only text parts are supported, not {}", part.r#type);
            return Err(Failure::invalid(field("type"), problem));
        }
        part.text.ok_or_else(|| Failure::invalid(field("text"), "is required"))
    });
    Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n"))
}

fn past_call(call: Value) -> ToolCall {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let function = &call["function"];
    ToolCall {
        id: text(&call["id"]),
        name: text(&function["name"]),
        arguments: text(&function["arguments"]),
    }
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Content {
    Whole { message: Turn, logprobs: Option<Logprobs> },
    Delta { delta: Turn, logprobs: Option<Logprobs> },
}

#[derive(Serialize)]
pub struct Turn {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<Role>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
}

#[derive(Serialize)]
pub struct Logprobs {
    content: Vec<Position>,
}

#[derive(Serialize)]
struct Position {
    #[serde(flatten)]
    chosen: WireCandidate,
    top_logprobs: Vec<WireCandidate>,
}

#[derive(Serialize)]
struct WireCandidate {
    id: u32,
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
}

impl Logprobs {
    fn of(tokens: Vec<TokenLogprobs>) -> Option<Self> {
        let position = |token: TokenLogprobs| Position {
            chosen: token.chosen.into(),
            top_logprobs: token.top.into_iter().map(WireCandidate::from).collect(),
        };
        (!tokens.is_empty()).then(|| Self { content: tokens.into_iter().map(position).collect() })
    }
}

impl From<Candidate> for WireCandidate {
    fn from(Candidate { id, bytes, logprob }: Candidate) -> Self {
        Self { id, token: String::from_utf8_lossy(&bytes).into_owned(), logprob, bytes }
    }
}
