//! Rewrites the turns that a template would refuse or skip into turns that it writes.
//!
//! How a turn is rewritten depends only on the template and the turn's neighbours, so the prompt of
//! a chat that has grown still starts with its last prompt.

use sha2::{Digest, Sha256};

use super::capabilities::{PastCalls, TemplateCapabilities};
use super::turn_rules::{CallWords, Folding, TurnRules};
use super::turns;
use crate::request::{Message, Role, Tool, ToolCall};
use crate::text::reply::CallSyntax;
use crate::text::reply::calls::CALL_ID_LENGTH;

pub const TOOLS_INTRODUCTION: &str = "You can call these tools:";
pub const RESULT_TAGS: [&str; 2] = ["<tool_response>", "</tool_response>"];

/// The content of a turn that has nothing to say, for a template that refuses an empty one.
const BLANK: &str = " ";

pub fn rewrite(
    capabilities: &TemplateCapabilities,
    messages: &[Message],
    tools: &[Tool],
) -> Vec<Message> {
    let rules = &capabilities.rules;
    let mut messages = messages.to_vec();
    if !rules.writes_lone_results || !capabilities.writes_results {
        messages = relay_results(messages, capabilities.writes_results);
    }
    if !rules.writes_further_calls && capabilities.past_calls != PastCalls::AsText {
        messages = messages.chunk_by(|_, next| next.role == Role::Tool).flat_map(split).collect();
    }
    messages.iter_mut().for_each(|message| adapt(capabilities, message));
    if !rules.writes_two_instructions {
        messages = join_where(&messages, |a, b| a.role.instructs() && b.role.instructs());
    }
    if (!capabilities.writes_tools || capabilities.needs_call_example) && !tools.is_empty() {
        explain_tools(capabilities, tools, &mut messages);
    }
    messages = fold_instructions(rules, messages);
    if rules.call_words == CallWords::OwnTurn {
        messages = messages.into_iter().flat_map(words_then_calls).collect();
    }
    alternate(rules, messages)
}

fn adapt(capabilities: &TemplateCapabilities, message: &mut Message) {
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
        let calls = capabilities.syntax.write(&std::mem::take(&mut message.tool_calls));
        let gap = if message.content.is_empty() { "" } else { "\n" };
        message.content += &format!("{gap}{calls}");
    }
    let is_empty = message.content.is_empty() && message.tool_calls.is_empty();
    if is_empty && !capabilities.rules.takes_empty_turns {
        message.content = BLANK.into();
    }
}

/// A history may come from another server, whose ids Mistral's templates would refuse.
fn shorten_id(id: &mut String) {
    if id.len() != CALL_ID_LENGTH || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        let digest = Sha256::digest(id.as_bytes());
        *id = digest.iter().take(CALL_ID_LENGTH).map(|byte| char::from(b'a' + byte % 26)).collect();
    }
}

/// A run of results becomes one turn of the user's, so that the roles still alternate.
fn relay_results(messages: Vec<Message>, keeps_those_of_calls: bool) -> Vec<Message> {
    let [open, close] = RESULT_TAGS;
    let quote = |it: &Message| format!("{open}\n{}\n{close}", it.content);
    let mut relayed = Vec::new();
    for run in messages.chunk_by(|_, next| next.role == Role::Tool) {
        let calls = if keeps_those_of_calls { run[0].tool_calls.len() } else { 0 };
        let kept = usize::from(run[0].role != Role::Tool) + calls;
        let (kept, results) = run.split_at(kept.min(run.len()));
        relayed.extend_from_slice(kept);
        if !results.is_empty() {
            let content = Vec::from_iter(results.iter().map(quote)).join("\n");
            let media = results.iter().flat_map(|it| it.media.clone()).collect();
            relayed.push(Message { media, ..Message::new(Role::User, content) });
        }
    }
    relayed
}

/// Gives each call of the first message a turn of its own, followed by its result.
fn split(run: &[Message]) -> Vec<Message> {
    let (mut first, mut results) = (run[0].clone(), run[1..].iter().cloned());
    let further = first.tool_calls.split_off(first.tool_calls.len().min(1));
    let mut turns = vec![first];
    for call in further {
        turns.extend(results.next());
        turns.push(Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") });
    }
    turns.extend(results);
    turns
}

fn words_then_calls(mut message: Message) -> Vec<Message> {
    if !message.has_words_beside_calls() {
        return vec![message];
    }
    let tool_calls = std::mem::take(&mut message.tool_calls);
    vec![message, Message { tool_calls, ..Message::new(Role::Assistant, "") }]
}

fn explain_tools(
    capabilities: &TemplateCapabilities,
    offered: &[Tool],
    messages: &mut Vec<Message>,
) {
    let list: String = turns::tools(offered).iter().map(|tool| format!("{tool}\n")).collect();
    let (name, arguments) = ("TOOL_NAME".into(), r#"{"PARAMETER": VALUE}"#.into());
    let example = capabilities.syntax.write(&[ToolCall { name, arguments, ..ToolCall::default() }]);
    let mut explanation = if capabilities.writes_tools {
        format!("To call a tool, write:\n{example}")
    } else {
        format!("{TOOLS_INTRODUCTION}\n<tools>\n{list}</tools>\nTo call one, write:\n{example}")
    };
    if !capabilities.writes_results {
        explanation += "\nIts result will come back in <tool_response> tags.";
    }
    match messages.first_mut() {
        Some(first) if first.role.instructs() => {
            first.content += &format!("\n\n{explanation}");
        }
        _ => messages.insert(0, Message::new(Role::System, explanation)),
    }
}

/// A system or developer turn with no place joins the user's turns beside it, or becomes one. It
/// joins a result instead if a user's turn there would change how the earlier turns are written.
fn fold_instructions(rules: &TurnRules, mut messages: Vec<Message>) -> Vec<Message> {
    let unfolded = match rules.folding {
        Folding::None => return messages,
        Folding::Late => messages.iter().take_while(|it| it.role.instructs()).count(),
        Folding::All => 0,
    };
    let mut later = messages.split_off(unfolded);
    if !rules.user_turn_keeps_history {
        later = join_where(&later, |a, b| {
            (a.role == Role::Tool || a.role.instructs()) && b.role.instructs()
        });
    }
    let is_spoken = |it: &Message| it.role.instructs() || it.role == Role::User;
    let joins = |a: &Message, b: &Message| {
        is_spoken(a) && is_spoken(b) && (a.role.instructs() || b.role.instructs())
    };
    messages.extend(later.chunk_by(joins).map(|run| {
        if !run.iter().any(|it| it.role.instructs()) {
            return run[0].clone();
        }
        let name = run.iter().find(|it| it.role == Role::User).and_then(|it| it.name.clone());
        Message { role: Role::User, name, ..join(run) }
    }));
    messages
}

/// Joins neighbours of one role and adds blank turns, as far as the template demands it.
fn alternate(rules: &TurnRules, messages: Vec<Message>) -> Vec<Message> {
    let joined = join_where(&messages, |a, b| match (a.role, b.role) {
        (Role::User, Role::User) => !rules.writes_two_user_turns,
        (Role::Assistant, Role::Assistant) => {
            !rules.writes_two_assistant_turns && a.tool_calls.is_empty()
        }
        _ => false,
    });
    let (mut turns, mut has_begun) = (Vec::<Message>::new(), false);
    for next in joined {
        let awaits_reply =
            turns.last().is_some_and(|it| it.role == Role::Tool || !it.tool_calls.is_empty());
        if next.role == Role::User && awaits_reply && !rules.takes_user_after_results {
            turns.push(Message::new(Role::Assistant, BLANK));
        } else if next.role == Role::Assistant && !has_begun && !rules.takes_assistant_first {
            turns.push(Message::new(Role::User, BLANK));
        }
        has_begun |= !next.role.instructs();
        turns.push(next);
    }
    turns
}

fn join_where(messages: &[Message], joins: impl Fn(&Message, &Message) -> bool) -> Vec<Message> {
    messages.chunk_by(joins).map(join).collect()
}

fn join(run: &[Message]) -> Message {
    let contents = run.iter().map(|it| it.content.as_str()).filter(|it| !it.is_empty());
    let reasoning = Vec::from_iter(run.iter().filter_map(|it| it.reasoning.as_deref()));
    Message {
        role: run[0].role,
        content: Vec::from_iter(contents).join("\n\n"),
        media: run.iter().flat_map(|it| it.media.clone()).collect(),
        name: run[0].name.clone(),
        reasoning: (!reasoning.is_empty()).then(|| reasoning.join("\n\n")),
        tool_calls: run.iter().flat_map(|it| it.tool_calls.clone()).collect(),
        tool_call_id: run[0].tool_call_id.clone(),
    }
}
