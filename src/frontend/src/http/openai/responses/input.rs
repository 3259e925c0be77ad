//! Converts input items to messages. A template wants reasoning, text and calls together in one
//! turn.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::http::fields::{Text, TextOrList, append, each, not_one_of, required};
use crate::http::openai::tools::Arguments;
use crate::request::{Failure, Message, Role, ToolCall};

const TYPES: &str = "message, reasoning, function_call or function_call_output";

#[derive(Deserialize, JsonSchema)]
pub struct InputItem {
    /// message (the default), reasoning, function_call or function_call_output
    r#type: Option<String>,
    role: Option<String>,
    content: Option<Text>,
    summary: Option<Text>,
    call_id: Option<String>,
    name: Option<String>,
    arguments: Option<Arguments>,
    output: Option<Text>,
}

pub fn conversation(
    instructions: Option<String>,
    input: TextOrList<Vec<InputItem>>,
) -> Result<Vec<Message>, Failure> {
    let items = match input {
        TextOrList::Text(text) => vec![Message::new(Role::User, text)],
        TextOrList::List(items) => each("input", items, InputItem::convert)?,
    };
    let instructions = instructions.filter(|text| !text.is_empty());
    let mut turns = Vec::from_iter(instructions.map(|text| Message::new(Role::System, text)));
    for mut next in items {
        match turns.last_mut().filter(|turn| continues(turn, &next)) {
            Some(turn) => {
                append(turn, &mut next);
                turn.tool_calls.extend(next.tool_calls);
            }
            None => turns.push(next),
        }
    }
    Ok(turns)
}

fn continues(turn: &Message, next: &Message) -> bool {
    match (turn.role, next.role) {
        // Many templates take only one turn of instructions.
        (Role::System | Role::Developer, Role::System | Role::Developer) => true,
        // Reasoning starts a new turn, and so does text after a turn that has only text.
        (Role::Assistant, Role::Assistant) => {
            let has_calls = !turn.tool_calls.is_empty() || !next.tool_calls.is_empty();
            next.reasoning.is_none() && (has_calls || turn.content.is_empty())
        }
        _ => false,
    }
}

impl InputItem {
    fn convert(self) -> Result<Message, Failure> {
        let silent = Message::new(Role::Assistant, "");
        match self.r#type.as_deref().unwrap_or("message") {
            "message" => {
                let role = role(&required("role", self.role)?)?;
                required("content", self.content)?.into_message(role, "content")
            }
            "reasoning" => {
                let content = self.content.map(|text| text.join("content")).transpose()?;
                let summary = self.summary.map(|text| text.join("summary")).transpose()?;
                let reasoning = content.into_iter().chain(summary).find(|text| !text.is_empty());
                Ok(Message { reasoning, ..silent })
            }
            "function_call" => {
                let call = ToolCall {
                    id: required("call_id", self.call_id)?,
                    name: required("name", self.name)?,
                    arguments: Arguments::text(self.arguments),
                };
                Ok(Message { tool_calls: vec![call], ..silent })
            }
            "function_call_output" => Ok(Message {
                tool_call_id: Some(required("call_id", self.call_id)?),
                ..required("output", self.output)?.into_message(Role::Tool, "output")?
            }),
            other => Err(not_one_of("type", TYPES, other)),
        }
    }
}

fn role(name: &str) -> Result<Role, Failure> {
    match name {
        "system" => Ok(Role::System),
        "developer" => Ok(Role::Developer),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        other => Err(not_one_of("role", "system, developer, user or assistant", other)),
    }
}
