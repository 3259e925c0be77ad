//! Claude Code starts its system prompt with a line for Anthropic's billing. It differs from chat
//! to chat, so it would keep every new chat from the prefix cache.

use crate::request::Message;

const START: &str = "x-anthropic-billing-header:";

/// A proxy may pass the line on in any API's system message.
pub fn remove_billing_lines(messages: &mut Vec<Message>) {
    messages.retain_mut(|message| {
        if !message.role.instructs()
            || !message.media.is_empty()
            || !message.content.contains(START)
        {
            return true;
        }
        let kept = message.content.split('\n').filter_map(without_billing);
        message.content = Vec::from_iter(kept).join("\n");
        !message.content.is_empty()
    });
}

/// Only its `key=value;` pairs go, since a proxy may join the next block to them with no line break.
fn without_billing(line: &str) -> Option<&str> {
    let Some(pairs) = line.strip_prefix(START) else { return Some(line) };
    let is_pair = |text: &&str| text.contains('=') && !text.trim().contains(' ');
    let end: usize = pairs.split_inclusive(';').take_while(is_pair).map(str::len).sum();
    Some(pairs[end..].trim_start()).filter(|rest| !rest.is_empty())
}
