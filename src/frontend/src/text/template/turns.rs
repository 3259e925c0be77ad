//! Messages and tools as a template expects them. What the template would skip is written out as
//! text.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::capabilities::{Folding, PastCalls, TemplateCapabilities};
use crate::request::{Attachment, MediaKind, Message, Role, Tool, ToolCall};
use crate::text::reply::CallSyntax;
use crate::text::reply::calls::{CALL_ID_LENGTH, hermes, lfm2};

pub const TOOLS_INTRODUCTION: &str = "You can call these tools:";
pub const RESULT_TAGS: [&str; 2] = ["<tool_response>", "</tool_response>"];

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

pub fn turns(
    capabilities: &TemplateCapabilities,
    messages: &[Message],
    tools: &[Tool],
) -> Vec<Value> {
    let mut messages: Vec<_> = messages.iter().map(|it| adapt(capabilities, it.clone())).collect();
    if !capabilities.writes_two_instructions {
        messages =
            messages.chunk_by(|a, b| a.role.instructs() && b.role.instructs()).map(join).collect();
    }
    if !capabilities.writes_results {
        messages =
            messages.chunk_by(|a, b| [a.role, b.role] == [Role::Tool; 2]).map(relay).collect();
    }
    if !capabilities.writes_tools && !tools.is_empty() {
        explain_tools(tools, &mut messages);
    }
    let unfolded = match capabilities.folding {
        Folding::None => messages.len(),
        Folding::Late => messages.iter().take_while(|it| it.role.instructs()).count(),
        Folding::All => 0,
    };
    let folded = fold_instructions(messages.split_off(unfolded));
    messages.extend(folded);
    messages.iter().map(|message| turn(capabilities, message)).collect()
}

fn adapt(capabilities: &TemplateCapabilities, mut message: Message) -> Message {
    // Many templates silently skip a role that they do not know.
    if message.role == Role::Developer && !capabilities.knows_developer_role {
        message.role = Role::System;
    }
    for call in message.tool_calls.iter_mut().filter(|call| call.arguments.trim().is_empty()) {
        call.arguments = "{}".into();
    }
    if matches!(capabilities.syntax, CallSyntax::Mistral(_)) {
        let ids = message.tool_calls.iter_mut().map(|call| &mut call.id);
        ids.chain(&mut message.tool_call_id).for_each(shorten_id);
    }
    if capabilities.past_calls == PastCalls::AsText && !message.tool_calls.is_empty() {
        let write =
            if capabilities.syntax == CallSyntax::Lfm2 { lfm2::write } else { hermes::write };
        let gap = if message.content.is_empty() { "" } else { "\n" };
        message.content += &format!("{gap}{}", write(&std::mem::take(&mut message.tool_calls)));
    }
    message
}

/// A history may come from another server, whose ids Mistral's templates would refuse.
fn shorten_id(id: &mut String) {
    if id.len() != CALL_ID_LENGTH || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        let digest = Sha256::digest(id.as_bytes());
        *id = digest.iter().take(CALL_ID_LENGTH).map(|byte| char::from(b'a' + byte % 26)).collect();
    }
}

fn join(run: &[Message]) -> Message {
    let content = Vec::from_iter(run.iter().map(|it| it.content.as_str())).join("\n\n");
    Message { content, media: media_of(run), ..run[0].clone() }
}

/// Each system or developer turn joins the user's turns beside it, or becomes one.
fn fold_instructions(messages: Vec<Message>) -> Vec<Message> {
    let is_spoken = |it: &Message| it.role.instructs() || it.role == Role::User;
    let joins = |a: &Message, b: &Message| {
        is_spoken(a) && is_spoken(b) && (a.role.instructs() || b.role.instructs())
    };
    let fold = |run: &[Message]| {
        if !run.iter().any(|it| it.role.instructs()) {
            return run[0].clone();
        }
        let name = run.iter().find(|it| it.role == Role::User).and_then(|it| it.name.clone());
        Message { role: Role::User, name, ..join(run) }
    };
    messages.chunk_by(joins).map(fold).collect()
}

/// A run of results becomes one turn of the user's, so that the roles still alternate.
fn relay(run: &[Message]) -> Message {
    if run[0].role != Role::Tool {
        return run[0].clone();
    }
    let [open, close] = RESULT_TAGS;
    let quote = |it: &Message| format!("{open}\n{}\n{close}", it.content);
    let content = run.iter().map(quote).collect::<Vec<_>>().join("\n");
    Message { media: media_of(run), ..Message::new(Role::User, content) }
}

fn media_of(run: &[Message]) -> Vec<Attachment> {
    run.iter().flat_map(|message| message.media.clone()).collect()
}

/// A template that takes no parts gets the marks of the media in its text, and passes them on.
fn content(
    capabilities: &TemplateCapabilities,
    Message { content, media, role, .. }: &Message,
) -> Value {
    // Qwen's templates read parts only in some roles' turns, but a user's is always among them.
    let has_media = capabilities.takes_parts && *role == Role::User && !media.is_empty();
    if !has_media && !capabilities.needs_parts {
        return content.as_str().into();
    }
    let mut parts = Vec::new();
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

fn explain_tools(offered: &[Tool], messages: &mut Vec<Message>) {
    let list: String = tools(offered).iter().map(|tool| format!("{tool}\n")).collect();
    let (name, arguments) = ("TOOL_NAME".into(), r#"{"PARAMETER": VALUE}"#.into());
    let example = hermes::write(&[ToolCall { name, arguments, ..ToolCall::default() }]);
    let explanation = format!(
        "{TOOLS_INTRODUCTION}\n<tools>\n{list}</tools>\nTo call one, write:\n{example}\n\
         Its result will come back in <tool_response> tags."
    );
    match messages.first_mut() {
        Some(first) if first.role.instructs() => {
            first.content += &format!("\n\n{explanation}");
        }
        _ => messages.insert(0, Message::new(Role::System, explanation)),
    }
}

/// Templates test whether a key is present, so unset ones are left out.
fn turn(capabilities: &TemplateCapabilities, message: &Message) -> Value {
    let calls = message.tool_calls.iter().map(|call| {
        let arguments = match serde_json::from_str(&call.arguments) {
            Ok(object) if capabilities.past_calls == PastCalls::WithObjects => {
                Value::Object(object)
            }
            _ => call.arguments.clone().into(),
        };
        let function = json!({"name": call.name, "arguments": arguments});
        json!({"id": call.id, "type": "function", "function": function})
    });
    // Harmony's template writes the text before a call as reasoning, and refuses to have both.
    let has_preamble = !message.content.is_empty() && !message.tool_calls.is_empty();
    let has_room_to_think = !has_preamble || capabilities.syntax != CallSyntax::Harmony;
    let mut turn = json!({
        "role": message.role,
        "content": content(capabilities, message),
        "name": message.name,
        "reasoning_content": message.reasoning,
        "thinking": message.reasoning.as_ref().filter(|_| has_room_to_think),
        "tool_call_id": message.tool_call_id,
        "tool_calls": (!message.tool_calls.is_empty()).then(|| Vec::from_iter(calls)),
    });
    turn.as_object_mut().expect("it is an object").retain(|_, value| !value.is_null());
    turn
}
