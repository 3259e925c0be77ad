//! Converts Anthropic's content blocks to chat turns. Each tool result becomes its own turn.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::http::fields::{
    Source, Text, TextOrList, TextPart, append, append_line, each, not_one_of, required,
};
use crate::request::{Failure, Message, Role, ToolCall};

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a message with a role and content")]
pub struct InputMessage {
    /// user, assistant or system
    role: String,
    #[schemars(required)]
    content: Option<TextOrList<Vec<InputBlock>>>,
}

#[derive(Deserialize, JsonSchema)]
struct InputBlock {
    /// text, image, video, document, search_result, tool_reference, thinking,
    /// redacted_thinking, tool_use or tool_result
    r#type: String,
    text: Option<String>,
    source: Option<Source>,
    tool_name: Option<String>,
    title: Option<String>,
    context: Option<String>,
    thinking: Option<String>,
    id: Option<String>,
    name: Option<String>,
    input: Option<Map<String, Value>>,
    tool_use_id: Option<String>,
    content: Option<Text>,
    is_error: Option<bool>,
}

/// Joins consecutive messages of the same role, as Anthropic does.
pub fn conversation(messages: Vec<InputMessage>) -> Result<Vec<Message>, Failure> {
    let mut turns: Vec<Message> = Vec::new();
    for next in each("messages", messages, InputMessage::convert)?.into_iter().flatten() {
        match turns.last_mut().filter(|turn| turn.role == next.role && turn.role != Role::Tool) {
            Some(turn) => join(turn, next),
            None => turns.push(next),
        }
    }
    // An empty prefill asks for an ordinary reply.
    turns.pop_if(|last| *last == Message::new(Role::Assistant, ""));
    Ok(turns)
}

fn join(turn: &mut Message, mut next: Message) {
    append(turn, &mut next);
    if let Some(reasoning) = next.reasoning {
        append_line(turn.reasoning.get_or_insert_default(), &reasoning);
    }
    turn.tool_calls.extend(next.tool_calls);
}

impl InputMessage {
    fn convert(self) -> Result<Vec<Message>, Failure> {
        let role = match self.role.as_str() {
            "user" => Role::User,
            "assistant" => Role::Assistant,
            "system" => Role::System,
            other => return Err(not_one_of("role", "user, assistant or system", other)),
        };
        match required("content", self.content)? {
            TextOrList::Text(text) => Ok(vec![Message::new(role, text)]),
            TextOrList::List(blocks) => each("content", blocks, |block| block.convert(role)),
        }
    }
}

impl InputBlock {
    fn convert(self, role: Role) -> Result<Message, Failure> {
        let silent = Message::new(role, "");
        match (self.r#type.as_str(), role) {
            ("text" | "image" | "video" | "document" | "search_result" | "tool_reference", _) => {
                let Self { r#type, text, source, tool_name, title, context, content, .. } = self;
                let rest = TextPart::default();
                TextPart { r#type, text, source, tool_name, title, context, content, ..rest }
                    .into_message(role)
            }
            ("thinking", Role::Assistant) => {
                Ok(Message { reasoning: Some(required("thinking", self.thinking)?), ..silent })
            }
            // Only Anthropic can read redacted thinking.
            ("redacted_thinking", Role::Assistant) => Ok(silent),
            ("tool_use", Role::Assistant) => {
                let call = ToolCall {
                    id: required("id", self.id)?,
                    name: required("name", self.name)?,
                    arguments: Value::Object(self.input.unwrap_or_default()).to_string(),
                };
                Ok(Message { tool_calls: vec![call], ..silent })
            }
            ("tool_result", Role::User) => {
                let result = self.content.unwrap_or(Text::Text(String::new()));
                let mut result = result.into_message(Role::Tool, "content")?;
                let tool_call_id = Some(required("tool_use_id", self.tool_use_id)?);
                // Templates have no other place for it.
                result.prepend(if self.is_error == Some(true) { "Error: " } else { "" });
                Ok(Message { tool_call_id, ..result })
            }
            (other, Role::Assistant) => {
                Err(not_one_of("type", "text, thinking or tool_use", other))
            }
            (other, Role::User) => Err(not_one_of(
                "type",
                "text, image, video, document, search_result or tool_result",
                other,
            )),
            (other, _) => Err(not_one_of("type", "text", other)),
        }
    }
}
