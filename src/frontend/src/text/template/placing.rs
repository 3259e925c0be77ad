//! Finds a way to give the template a chat so that it writes every message.
//!
//! What a template drops can depend on the whole chat, so each chat is tried with a tag on every
//! message.

use std::collections::HashSet;

use super::capabilities::{Folding, SOUGHT, TemplateCapabilities};
use super::turns::TOOLS_INTRODUCTION;
use crate::request::{Chat, Failure, Message, Role, ToolChoice};

/// `capabilities`, with as few system turns folded into the user's as will do. If none do, the refusal
/// is that of the chat as it was sent.
pub fn place_every_message(
    capabilities: TemplateCapabilities,
    chat: &Chat,
    render: impl Fn(&TemplateCapabilities, &Chat) -> Result<String, Failure>,
) -> Result<TemplateCapabilities, Failure> {
    let mut tagged = chat.clone();
    for (index, message) in tagged.messages.iter_mut().enumerate().filter(|(_, it)| has_words(it)) {
        message.content += &format!("{SOUGHT}{index}z");
    }
    let attempt = |folding: Folding| {
        let capabilities = TemplateCapabilities { folding, ..capabilities };
        check(&capabilities, chat, &render(&capabilities, &tagged)?).map(|()| capabilities)
    };
    let as_sent = TemplateCapabilities { folding: Folding::None, ..capabilities };
    attempt(Folding::None).or_else(|refusal| {
        let folded = attempt(Folding::Late).or_else(|_| attempt(Folding::All));
        // The template's own refusal may quote a message, so it comes from the chat with no tags.
        folded.map_err(|_| render(&as_sent, chat).err().unwrap_or(refusal))
    })
}

/// An assistant's turn with calls is placed by its calls. Many templates leave out its words on
/// purpose, as they leave out old reasoning.
fn has_words(message: &Message) -> bool {
    let is_call = message.role == Role::Assistant && !message.tool_calls.is_empty();
    !is_call && !message.content.trim().is_empty()
}

fn check(capabilities: &TemplateCapabilities, chat: &Chat, prompt: &str) -> Result<(), Failure> {
    let tags = prompt.split(SOUGHT).skip(1);
    let shown: HashSet<usize> = tags.filter_map(|it| it.split_once('z')?.0.parse().ok()).collect();
    let mut messages = chat.messages.iter().enumerate();
    if let Some((index, _)) = messages.find(|(at, it)| has_words(it) && !shown.contains(at)) {
        let problem = "the chat template has no place for this message";
        return Err(Failure::invalid(format!("messages[{index}]"), problem));
    }
    let offers_tools = !chat.tools.is_empty() && chat.tool_choice != ToolChoice::None;
    if offers_tools && !capabilities.writes_tools && !prompt.contains(TOOLS_INTRODUCTION) {
        return Err(Failure::invalid("tools", "the chat template has no place for them"));
    }
    Ok(())
}
