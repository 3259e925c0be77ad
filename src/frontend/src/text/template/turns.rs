//! Messages and tools as the JSON values that templates expect.

use serde_json::{Value, json};

use super::capabilities::{PastCalls, TemplateCapabilities};
use crate::request::{MediaKind, Message, Role, Tool, ToolCall};
use crate::text::reply::CallSyntax;

/// Templates print the description and the parameters without asking whether there are any.
pub fn tools(tools: &[Tool]) -> Vec<Value> {
    let describe = |tool: &Tool| {
        let no_parameters = || json!({"type": "object", "properties": {}});
        json!({"type": "function", "function": {
            "name": tool.name,
            "description": tool.description.as_deref().unwrap_or(""),
            "parameters": tool.parameters.clone().unwrap_or_else(no_parameters),
        }})
    };
    tools.iter().map(describe).collect()
}

pub fn turns(capabilities: &TemplateCapabilities, messages: &[Message]) -> Vec<Value> {
    messages.iter().map(|message| turn(capabilities, message)).collect()
}

/// A template that takes no parts gets the marks of the media in its text, and passes them on.
fn content(
    capabilities: &TemplateCapabilities,
    Message { content, media, role, reasoning, .. }: &Message,
) -> Value {
    // Qwen's templates read parts only in some roles' turns, but a user's is always among them.
    let has_media = capabilities.takes_parts && *role == Role::User && !media.is_empty();
    let reasoning = reasoning.as_ref().filter(|it| {
        capabilities.takes_reasoning_as_part && *role == Role::Assistant && !it.is_empty()
    });
    if !has_media && !capabilities.needs_parts && reasoning.is_none() {
        return content.as_str().into();
    }
    let mut parts = Vec::from_iter(reasoning.map(|it| json!({"type": "thinking", "thinking": it})));
    for piece in content.split_inclusive(MediaKind::is_mark) {
        let kind = piece.chars().next_back().and_then(MediaKind::of_mark).filter(|_| has_media);
        let text = kind.and_then(|kind| piece.strip_suffix(kind.mark())).unwrap_or(piece);
        parts.extend((!text.is_empty()).then(|| json!({"type": "text", "text": text})));
        parts.extend(kind.map(|kind| json!({"type": kind.to_string()})));
    }
    if parts.is_empty() {
        parts.push(json!({"type": "text", "text": ""}));
    }
    parts.into()
}

/// Templates test whether a key is present, so unset ones are left out.
fn turn(capabilities: &TemplateCapabilities, message: &Message) -> Value {
    let calls = message.tool_calls.iter().map(|call| {
        let arguments = match ToolCall::parse_arguments(&call.arguments) {
            _ if capabilities.past_calls != PastCalls::WithObjects => json!(call.arguments),
            Some(object) => Value::Object(object),
            None if capabilities.rules.writes_broken_arguments => json!(call.arguments),
            // The model must see its mistake to make sense of the result.
            None => json!({"arguments": call.arguments}),
        };
        let function = json!({"name": call.name, "arguments": arguments});
        json!({"id": call.id, "type": "function", "function": function})
    });
    // Harmony's template writes the text before a call as reasoning, and refuses to have both.
    let has_preamble = !message.content.is_empty() && !message.tool_calls.is_empty();
    let has_room_to_think = !has_preamble || capabilities.syntax != CallSyntax::Harmony;
    // Cohere's templates have this one place for all that comes before a call.
    let plan = message.reasoning.iter().chain([&message.content]).filter(|it| !it.is_empty());
    let plan = (!message.tool_calls.is_empty()).then(|| Vec::from_iter(plan.cloned()).join("\n\n"));
    let mut turn = json!({
        "role": message.role,
        "content": content(capabilities, message),
        "name": message.name,
        "reasoning_content": message.reasoning,
        "reasoning": message.reasoning,
        "thinking": message.reasoning.as_ref().filter(|_| has_room_to_think),
        "tool_plan": plan,
        "tool_call_id": message.tool_call_id,
        "tool_calls": (!message.tool_calls.is_empty()).then(|| Vec::from_iter(calls)),
    });
    turn.as_object_mut().expect("it is an object").retain(|_, value| !value.is_null());
    turn
}
