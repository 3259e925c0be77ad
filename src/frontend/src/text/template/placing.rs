//! Finds a way to give the template a chat so that it writes every message and every call.
//!
//! What a template drops can depend on the whole chat, so each chat is tried with a tag on each of
//! them.

use std::collections::HashSet;

use serde_json::Value;

use super::capabilities::{PastCalls, SOUGHT, TemplateCapabilities};
use super::plain_schemas::Schemas;
use super::rewriting::TOOLS_INTRODUCTION;
use super::turn_rules::{CallWords, Folding, TurnRules, tag};
use crate::request::{Chat, Failure, Message, ToolCall};

/// `capabilities`, or else the least rewriting beyond them that will do. If none does, the refusal
/// is that of the first try.
pub fn place_every_message(
    capabilities: TemplateCapabilities,
    chat: &Chat,
    render: impl Fn(&TemplateCapabilities, &Chat) -> Result<String, Failure>,
) -> Result<TemplateCapabilities, Failure> {
    // For each tag, the index of its message.
    let (mut tagged, mut owners) = (chat.clone(), Vec::new());
    for (index, message) in tagged.messages.iter_mut().enumerate() {
        if !message.content.trim().is_empty() {
            message.content += &tag(owners.len());
            owners.push(index);
        }
        for call in &mut message.tool_calls {
            tag_call(call, &tag(owners.len()));
            owners.push(index);
        }
    }
    let attempt = |capabilities: TemplateCapabilities| {
        check(&capabilities, chat, &owners, &render(&capabilities, &tagged)?).map(|()| capabilities)
    };
    attempt(capabilities).or_else(|refusal| {
        let placed = fallbacks(capabilities, chat).find_map(|it| attempt(it).ok());
        // The template's own refusal may quote a message, so it comes from the chat with no tags.
        placed.ok_or_else(|| render(&capabilities, chat).err().unwrap_or(refusal))
    })
}

fn tag_call(call: &mut ToolCall, tag: &str) {
    call.name += tag;
    match ToolCall::parse_arguments(&call.arguments) {
        Some(mut arguments) => {
            arguments.insert("x".into(), tag.into());
            call.arguments = Value::Object(arguments).to_string();
        }
        None => call.arguments += tag,
    }
}

fn fallbacks(
    probed: TemplateCapabilities,
    chat: &Chat,
) -> impl Iterator<Item = TemplateCapabilities> {
    let folded = |folding| TurnRules { folding, ..probed.rules };
    let foldings = [Folding::None, Folding::Late, Folding::All].into_iter();
    let foldings = foldings.filter(move |&folding| folding >= probed.rules.folding);
    let mut ways =
        Vec::from_iter(foldings.map(|it| TemplateCapabilities { rules: folded(it), ..probed }));
    if chat.messages.iter().any(Message::has_words_beside_calls) {
        let rules = TurnRules { call_words: CallWords::OwnTurn, ..probed.rules };
        ways.push(TemplateCapabilities { rules, ..probed });
    }
    ways.push(TemplateCapabilities {
        rules: TurnRules::STRICT,
        past_calls: PastCalls::AsText,
        writes_results: false,
        ..probed
    });
    let forms: &[Schemas] = match probed.writes_tools && !chat.tools.is_empty() {
        true => &[Schemas::AsGiven, Schemas::Plain, Schemas::PlainAndTyped],
        false => &[Schemas::AsGiven],
    };
    let in_each_form =
        |way| forms.iter().map(move |&schemas| TemplateCapabilities { schemas, ..way });
    ways.into_iter().flat_map(in_each_form).skip(1)
}

fn check(
    capabilities: &TemplateCapabilities,
    chat: &Chat,
    owners: &[usize],
    prompt: &str,
) -> Result<(), Failure> {
    let tags = prompt.split(SOUGHT).skip(1);
    let shown: HashSet<usize> = tags.filter_map(|it| it.split_once('z')?.0.parse().ok()).collect();
    if let Some((_, index)) = owners.iter().enumerate().find(|(at, _)| !shown.contains(at)) {
        let problem = "the chat template has no place for this message";
        return Err(Failure::invalid(format!("messages[{index}]"), problem));
    }
    if chat.offers_tools() && !capabilities.writes_tools && !prompt.contains(TOOLS_INTRODUCTION) {
        return Err(Failure::invalid("tools", "the chat template has no place for them"));
    }
    Ok(())
}
