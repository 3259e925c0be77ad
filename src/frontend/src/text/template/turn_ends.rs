//! Finds the tokens with which a template ends the assistant's turn.
//!
//! A fine-tune's files often name only its base model's EOS, which the model no longer writes.

use super::capabilities::SOUGHT;
use super::{TemplateCapabilities, Tokenizer};
use crate::request::{Message, Role, TokenId};
use crate::text::reply::CallSyntax;

/// `render` returns an empty string for a chat that the template refuses.
pub fn probe(
    capabilities: &TemplateCapabilities,
    tokenizer: &Tokenizer,
    render: impl Fn(Vec<Message>) -> String,
) -> Vec<TokenId> {
    let (syntax, question) = (capabilities.syntax, Message::new(Role::User, "a"));
    let text = render(vec![question.clone(), Message::new(Role::Assistant, SOUGHT), question]);
    let mut rest = text.split_once(SOUGHT).map_or("", |(_, rest)| rest.trim_start());
    for tag in syntax.answer_tags() {
        rest = rest.strip_prefix(tag).unwrap_or(rest).trim_start();
    }
    // GLM has no end marker, so its turn ends at the token that starts the next one. Harmony's
    // ends the reasoning too.
    let added = tokenizer.added_tokens().map(|token| token.content.as_str());
    let written = added.filter(|it| rest.starts_with(it)).max_by_key(|it| it.len());
    let written = written.filter(|_| syntax != CallSyntax::Harmony);
    let ends = written.into_iter().chain(syntax.turn_ends().iter().copied());
    ends.filter_map(|text| tokenizer.id_of(text)).collect()
}
