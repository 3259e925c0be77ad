//! The messages and tools of a chat completion.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::custom_tools::custom_arguments;
use super::tools::{Arguments, ChatTool, WireToolChoice};
use crate::http::body::JsonBody;
use crate::http::fields::unsupported::{self, refuse};
use crate::http::fields::{
    IgnoredTools, TemplateFields, Text, ThinkingFields, each, inside, required,
};
use crate::http::openapi::{Describe, describe};
use crate::request::{Chat, Failure, Message, Role, ToolCall};

pub const CHAT_FIELDS: &[Describe] =
    &[describe::<ConversationFields>, describe::<TemplateFields>, describe::<ThinkingFields>];

pub fn read_chat(body: &JsonBody) -> Result<(Chat, IgnoredTools), Failure> {
    refuse(body, unsupported::IN_CHATS)?;
    refuse(body, unsupported::SYSTEM)?;
    let ConversationFields { messages, tools, tool_choice } = body.parse()?;
    let messages = required("messages", messages)?.into_iter().enumerate();
    let messages = messages.map(|(at, message)| message.convert(at)).collect::<Result<_, _>>()?;
    let mut ignored = IgnoredTools::default();
    let tools = each("tools", tools.unwrap_or_default(), |tool| tool.convert(&mut ignored))?;
    let tool_choice = tool_choice.map(|choice| choice.convert(|_, name| name)).transpose()?;
    let chat = Chat {
        tools: tools.into_iter().flatten().collect(),
        tool_choice: tool_choice.unwrap_or_default(),
        ..TemplateFields::chat(body, messages)?
    };
    Ok((chat, ignored))
}

pub fn custom_tool_names(body: &JsonBody) -> Result<HashSet<String>, Failure> {
    #[derive(Deserialize)]
    struct Tools {
        tools: Option<Vec<ChatTool>>,
    }
    Ok(body.parse::<Tools>()?.tools.iter().flatten().filter_map(ChatTool::custom_name).collect())
}

#[derive(Deserialize, JsonSchema)]
pub struct ConversationFields {
    #[schemars(required)]
    messages: Option<Vec<ChatMessage>>,
    tools: Option<Vec<ChatTool>>,
    tool_choice: Option<WireToolChoice>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a message with a role and content")]
struct ChatMessage {
    /// system, developer, user, assistant or tool
    role: String,
    content: Option<Text>,
    name: Option<String>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    thinking: Option<String>,
    tool_call_id: Option<String>,
    tool_calls: Option<Vec<PastCall>>,
    #[schemars(skip)]
    images: Option<Vec<IgnoredAny>>,
    #[schemars(skip)]
    function_call: Option<IgnoredAny>,
}

#[derive(Deserialize, JsonSchema)]
struct PastCall {
    id: Option<String>,
    function: Option<PastFunctionCall>,
    custom: Option<PastCustomCall>,
}

#[derive(Deserialize, JsonSchema)]
struct PastCustomCall {
    name: String,
    input: String,
}

#[derive(Deserialize, JsonSchema)]
struct PastFunctionCall {
    name: String,
    arguments: Option<Arguments>,
}

impl ChatMessage {
    fn convert(self, index: usize) -> Result<Message, Failure> {
        let role = Role::of_message(index, &self.role)?;
        if self.images.is_some_and(|images| !images.is_empty()) {
            let field = format!("messages[{index}].images");
            return Err(Failure::invalid(field, "not supported: send image_url parts in content"));
        }
        if self.function_call.is_some() {
            let field = format!("messages[{index}].function_call");
            return Err(Failure::invalid(field, "not supported: send it in tool_calls"));
        }
        let content = match self.content {
            // A turn that only calls tools has no text.
            None if role == Role::Assistant => Ok(Message::new(role, "")),
            content => {
                required("content", content).and_then(|text| text.into_message(role, "content"))
            }
        };
        let in_message = |failure| inside(&format!("messages[{index}]"), failure);
        let tool_calls = each("tool_calls", self.tool_calls.unwrap_or_default(), PastCall::convert);
        Ok(Message {
            name: self.name,
            reasoning: self.reasoning_content.or(self.reasoning).or(self.thinking),
            tool_calls: tool_calls.map_err(in_message)?,
            tool_call_id: self.tool_call_id,
            ..content.map_err(in_message)?
        })
    }
}

impl PastCall {
    fn convert(self) -> Result<ToolCall, Failure> {
        let (name, arguments) = match (self.function, self.custom) {
            (None, Some(PastCustomCall { name, input })) => (name, custom_arguments(&input)),
            (function, _) => {
                let PastFunctionCall { name, arguments } = required("function", function)?;
                (name, Arguments::text(arguments))
            }
        };
        Ok(ToolCall { id: self.id.unwrap_or_default(), name, arguments })
    }
}
