//! Puts the words beside an assistant's calls into the prompt, for a template that skips them.
//!
//! They go where the model wrote them, just before the calls. A turn of their own would show the
//! model ending its turn without the call that it has announced.

use super::capabilities::{SOUGHT, offering};
use super::common_prefix;
use super::turn_rules::{calling, result};
use crate::request::{Chat, Message, Role};
use crate::text::reply::CallSyntax;
use crate::text::reply::calls::harmony::{CHANNEL, END, MESSAGE, START};

/// What the template writes between the header of a turn and the name of its first call.
pub fn probe_opening(syntax: CallSyntax, render: impl Fn(&Chat) -> String) -> Option<String> {
    let (question, mut call) = (Message::new(Role::User, "a"), calling(&["{}".into()]));
    call.tool_calls[0].name = SOUGHT.into();
    let asked = render(&offering("f", vec![question.clone()]));
    let called = render(&offering("f", vec![question, call, result(0, "b")]));
    let header = common_prefix(&called, &asked);
    // The two may part in the middle of a tag.
    let open_tag = header.rfind(['<', '[']).filter(|&at| !header[at..].contains(['>', ']']));
    let (opening, _) = called[open_tag.unwrap_or(header.len())..].split_once(SOUGHT)?;
    let opening = &opening[syntax.opener().and_then(|it| opening.find(it)).unwrap_or(0)..];
    // A number or an id differs from call to call, and Llama 3's calls must start their turn.
    let is_fixed = !opening.contains(|letter: char| letter.is_ascii_digit());
    (is_fixed && syntax != CallSyntax::Llama3).then(|| opening.to_owned())
}

/// The words that were taken out of a chat's turns. A mark in the name of each turn's first call
/// shows where they belong.
pub struct TakenWords {
    /// Random, so that no message can hold it.
    mark: String,
    words: Vec<String>,
}

impl TakenWords {
    pub fn take(messages: &mut [Message]) -> Self {
        let (mark, mut words) = (format!("q{:032x}q", rand::random::<u128>()), Vec::new());
        for message in messages.iter_mut().filter(|it| it.has_words_beside_calls()) {
            message.tool_calls[0].name.insert_str(0, &format!("{mark}{}q", words.len()));
            words.push(std::mem::take(&mut message.content));
        }
        Self { mark, words }
    }

    /// Removes the marks. Words whose call does not start with `opening` are left out.
    pub fn insert(mut self, text: &str, opening: &str, syntax: CallSyntax) -> String {
        let mut pieces = text.split(&self.mark);
        let mut prompt = pieces.next().unwrap_or_default().to_owned();
        for (index, rest) in pieces.filter_map(|piece| piece.split_once('q')) {
            let words = index.parse().ok().and_then(|index: usize| self.words.get_mut(index));
            // The template may write the name again, above the call's result.
            if let Some(words) = words.filter(|it| !it.is_empty() && prompt.ends_with(opening)) {
                let words = before_calls(&std::mem::take(words), syntax);
                prompt.insert_str(prompt.len() - opening.len(), &words);
            }
            prompt += rest;
        }
        prompt
    }
}

fn before_calls(words: &str, syntax: CallSyntax) -> String {
    match syntax {
        CallSyntax::Harmony => format!("{CHANNEL}commentary{MESSAGE}{words}{END}{START}assistant"),
        CallSyntax::Mistral(_) | CallSyntax::Gemma => words.into(),
        _ => format!("{words}\n"),
    }
}
