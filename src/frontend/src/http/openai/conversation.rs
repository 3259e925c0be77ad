//! The messages and tools of a chat completion.

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;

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
    function: PastFunctionCall,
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
        Ok(Message {
            name: self.name,
            reasoning: self.reasoning_content.or(self.reasoning).or(self.thinking),
            tool_calls: self.tool_calls.into_iter().flatten().map(ToolCall::from).collect(),
            tool_call_id: self.tool_call_id,
            ..content.map_err(|failure| inside(&format!("messages[{index}]"), failure))?
        })
    }
}

impl From<PastCall> for ToolCall {
    fn from(PastCall { id, function }: PastCall) -> Self {
        let arguments = Arguments::text(function.arguments);
        Self { id: id.unwrap_or_default(), name: function.name, arguments }
    }
}
