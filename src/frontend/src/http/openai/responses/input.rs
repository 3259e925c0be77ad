//! Converts input items to messages. A template wants reasoning, text and calls together in one
//! turn.

use schemars::JsonSchema;
use serde::Deserialize;

use super::tools::{Callees, ResponseTool, ToolList, ToolName};
use crate::http::fields::{Text, TextOrList, append, each, not_one_of, required};
use crate::http::openai::custom_tools::custom_arguments;
use crate::http::openai::tools::Arguments;
use crate::request::{Failure, Message, Role, ToolCall};

const TYPES: &str =
    "message, reasoning, additional_tools, or a function's or custom tool's call or output";

#[derive(Deserialize, JsonSchema)]
pub struct InputItem {
    /// message (the default), reasoning, function_call, function_call_output, custom_tool_call,
    /// custom_tool_call_output or additional_tools
    r#type: Option<String>,
    role: Option<String>,
    content: Option<Text>,
    summary: Option<Text>,
    call_id: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    arguments: Option<Arguments>,
    input: Option<String>,
    output: Option<Text>,
    tools: Option<Vec<ResponseTool>>,
}

/// Templates have one place for tools, so those of every item join the request's.
pub fn take_additional_tools(
    input: &mut TextOrList<Vec<InputItem>>,
    list: &mut ToolList,
) -> Result<(), Failure> {
    let TextOrList::List(items) = input else { return Ok(()) };
    let taken = each("input", items, |item| match item.r#type.as_deref() {
        Some("additional_tools") => list.add(required("tools", item.tools.take())?),
        _ => Ok(()),
    });
    taken.map(drop)
}

pub fn conversation(
    instructions: Option<String>,
    input: TextOrList<Vec<InputItem>>,
    callees: &Callees,
) -> Result<Vec<Message>, Failure> {
    let items = match input {
        TextOrList::Text(text) => vec![Some(Message::new(Role::User, text))],
        TextOrList::List(items) => each("input", items, |item| {
            let is_turn = item.r#type.as_deref() != Some("additional_tools");
            is_turn.then(|| item.convert(callees)).transpose()
        })?,
    };
    let instructions = instructions.filter(|text| !text.is_empty());
    let mut turns = Vec::from_iter(instructions.map(|text| Message::new(Role::System, text)));
    for mut next in items.into_iter().flatten() {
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
    fn convert(self, callees: &Callees) -> Result<Message, Failure> {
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
            kind @ ("function_call" | "custom_tool_call") => {
                let id = required("call_id", self.call_id)?;
                let tool =
                    ToolName { namespace: self.namespace, name: required("name", self.name)? };
                let arguments = match kind {
                    "function_call" => Arguments::text(self.arguments),
                    _ => custom_arguments(&required("input", self.input)?),
                };
                let call = ToolCall { id, name: callees.offered_name(tool), arguments };
                Ok(Message { tool_calls: vec![call], ..silent })
            }
            "function_call_output" | "custom_tool_call_output" => Ok(Message {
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
