//! Escapes every string of a chat that its caller wrote, before the template sees it.

use std::collections::BTreeSet;
use std::ops::Bound;

use serde_json::Value;

use crate::request::{Chat, Message, Role, Tool, ToolCall};
use crate::text::control_tokens::ControlTokens;
use crate::text::escape::{BREAK, push_escaped};

/// By default it escapes only the reserved characters.
#[derive(Default)]
pub struct Escaper<'a> {
    controls: Option<&'a ControlTokens>,
    /// What is left of each token in the prompt if the template wrote its start.
    endings: BTreeSet<&'a str>,
    longest_ending: usize,
    /// These stay as they are in an assistant's content.
    reply_markers: &'a [&'static str],
}

impl<'a> Escaper<'a> {
    /// Also breaks any control token that the caller's text has a part in. A template may join or
    /// cut strings, so it is not enough to break those that one string spells out.
    pub fn breaking(
        controls: &'a ControlTokens,
        in_prompt: &[&'a str],
        reply_markers: &'a [&'static str],
    ) -> Self {
        let tokens = BTreeSet::from_iter(in_prompt.iter().copied()).into_iter();
        let endings: BTreeSet<_> =
            tokens.flat_map(|it| it.char_indices().skip(1).map(move |(at, _)| &it[at..])).collect();
        let longest_ending = endings.iter().map(|ending| ending.len()).max().unwrap_or(0);
        Self { controls: Some(controls), endings, longest_ending, reply_markers }
    }

    pub fn chat(&self, chat: &Chat) -> Chat {
        // A variable is often a word that the template compares, such as "think".
        let variable = |(name, value): (&String, _)| {
            (name.clone(), map_strings(value, &|text| self.without_start(text, &[])))
        };
        Chat {
            messages: chat.messages.iter().map(|message| self.message(message)).collect(),
            tools: chat.tools.iter().map(|tool| self.tool(tool)).collect(),
            template_variables: chat.template_variables.iter().map(variable).collect(),
            tool_choice: chat.tool_choice.clone(),
            single_call: chat.single_call,
            ending: chat.ending,
        }
    }

    fn message(&self, message: &Message) -> Message {
        let Message { role, content, media, name, reasoning, tool_calls, tool_call_id } = message;
        let kept = if *role == Role::Assistant { self.reply_markers } else { &[] };
        let (mut escaped, mut start) = (Message::new(*role, ""), 0);
        for attachment in media {
            escaped.content += &self.keeping(&content[start..attachment.offset], kept);
            escaped.attach(attachment.clone());
            start = attachment.offset + attachment.kind.mark().len_utf8();
        }
        escaped.content += &self.keeping(&content[start..], kept);
        let call = |ToolCall { id, name, arguments }: &ToolCall| ToolCall {
            id: self.text(id),
            name: self.text(name),
            arguments: self.json(arguments),
        };
        Message {
            name: name.as_deref().map(|it| self.text(it)),
            reasoning: reasoning.as_deref().map(|it| self.text(it)),
            tool_calls: tool_calls.iter().map(call).collect(),
            tool_call_id: tool_call_id.as_deref().map(|it| self.text(it)),
            ..escaped
        }
    }

    fn tool(&self, Tool { name, description, parameters, strict, .. }: &Tool) -> Tool {
        Tool {
            name: self.text(name),
            description: description.as_deref().map(|it| self.text(it)),
            parameters: parameters.as_ref().map(|it| map_strings(it, &|text| self.text(text))),
            strict: *strict,
            grammar: None,
        }
    }

    /// Decodes each string, since `\u003c` spells a token too. The layout stays as it is.
    fn json(&self, json: &str) -> String {
        if ToolCall::parse_arguments(json).is_none() {
            return self.text(json);
        }
        let (mut escaped, mut rest) = (String::new(), json);
        while let Some(start) = rest.find('"') {
            let mut strings = serde_json::Deserializer::from_str(&rest[start..]).into_iter();
            let text: String = strings.next().and_then(Result::ok).expect("it has been parsed");
            let (end, changed) = (start + strings.byte_offset(), self.text(&text));
            if changed == text {
                escaped += &rest[..end];
            } else {
                escaped.extend([&rest[..start], &Value::from(changed).to_string()]);
            }
            rest = &rest[end..];
        }
        escaped + rest
    }

    pub fn text(&self, text: &str) -> String {
        self.keeping(text, &[])
    }

    fn keeping(&self, text: &str, kept: &[&str]) -> String {
        let mut escaped = self.without_start(text, kept);
        if self.may_continue_a_token(text.trim()) {
            // After the whitespace, which the template may trim.
            escaped.insert(escaped.len() - escaped.trim_start().len(), BREAK);
        }
        escaped
    }

    fn may_continue_a_token(&self, text: &str) -> bool {
        let mut from_text = self.endings.range::<str, _>((Bound::Included(text), Bound::Unbounded));
        let is_inside = !text.is_empty() && from_text.next().is_some_and(|it| it.starts_with(text));
        let mut starts = (1..=self.longest_ending).filter_map(|end| text.get(..end));
        is_inside || starts.any(|start| self.endings.contains(start))
    }

    /// No control token starts in the result, other than those in `kept`.
    fn without_start(&self, text: &str, kept: &[&str]) -> String {
        let mut added = self.controls.into_iter().flat_map(|it| it.added_in(text)).peekable();
        let mut escaped = String::with_capacity(text.len());
        for (at, letter) in text.char_indices() {
            push_escaped(&mut escaped, letter);
            while added.next_if(|(range, _)| range.end <= at).is_some() {}
            let is_opener = self.controls.is_some_and(|it| it.may_start_with(letter));
            let breaks = match added.peek().filter(|(range, _)| range.start <= at) {
                Some((range, is_control)) => *is_control && (range.start == at || is_opener),
                None => is_opener,
            };
            if breaks && !kept.iter().any(|marker| text[at..].starts_with(marker)) {
                escaped.push(BREAK);
            }
        }
        escaped
    }
}

/// Changes the keys too.
fn map_strings(value: &Value, change: &dyn Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => change(text).into(),
        Value::Array(items) => items.iter().map(|item| map_strings(item, change)).collect(),
        Value::Object(entries) => {
            entries.iter().map(|(key, item)| (change(key), map_strings(item, change))).collect()
        }
        other => other.clone(),
    }
}
