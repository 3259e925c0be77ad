//! Prompts to token ids that the engine can trust. All of it may be slow, so callers offload it.

use std::fmt::Display;
use std::sync::Arc;

use crate::request::{Failure, Limits, Message, Prompt, TokenId};
use crate::text::{Detokenizer, EncodeError, ModelText, SpecialTokens};

/// Rendering copies a chat several times, so one that is far too large is refused unrendered.
/// Real text has about four bytes a token.
const MAX_CHAT_BYTES_PER_TOKEN: usize = 64;
const ALWAYS_RENDERED_BYTES: usize = 1 << 20;

/// Callers tokenise to learn whether a text fits, so this limit is above a small context.
const ALWAYS_CONVERTED_TOKENS: usize = 1 << 17;

pub struct PromptEncoder {
    pub text: Arc<ModelText>,
    pub limits: Limits,
}

impl PromptEncoder {
    pub fn encode(&self, prompt: Prompt) -> Result<Vec<TokenId>, Failure> {
        let field = prompt.field();
        let ids = match prompt {
            Prompt::Text(text) => self.encode_text(&text, SpecialTokens::Add),
            Prompt::Tokens(ids) => Ok(ids),
            // The template writes BOS itself.
            Prompt::Chat(chat) => self.encode_text(&self.render(chat)?, SpecialTokens::AsWritten),
        };
        ids.and_then(|ids| self.check_prompt(&ids).map(|()| ids))
            .map_err(|problem| Failure::invalid(field, problem))
    }

    pub fn tokenize(&self, text: &str, add_special: bool) -> Result<Vec<TokenId>, Failure> {
        let special = if add_special { SpecialTokens::Add } else { SpecialTokens::AsWritten };
        let limit = self.conversion_limit();
        self.text.tokenizer.encode(text, special, limit).map_err(|error| match error {
            EncodeError::TooLong { .. } => {
                Failure::invalid("text", format!("{error}, but the limit is {limit}"))
            }
            EncodeError::Unencodable(_) => Failure::invalid("text", error.to_string()),
        })
    }

    pub fn detokenize(&self, ids: &[TokenId], mut text: Detokenizer) -> Result<String, Failure> {
        let limit = self.conversion_limit();
        if ids.len() > limit {
            let problem = format!("{} tokens, but the limit is {limit}", ids.len());
            return Err(Failure::invalid("token_ids", problem));
        }
        self.check_ids(ids).map_err(|problem| Failure::invalid("token_ids", problem))?;
        let vocabulary = self.text.tokenizer.vocabulary();
        let whole: String = ids.iter().map(|&id| text.push(vocabulary.bytes(id))).collect();
        Ok(whole + &text.finish())
    }

    fn render(&self, chat: Vec<Message>) -> Result<String, Failure> {
        let invalid = |problem: &str| Failure::invalid("messages", problem);
        let template = self.text.chat_template.as_ref().map_err(|reason| invalid(reason))?;
        if chat.is_empty() {
            return Err(invalid("must not be empty"));
        }
        let bytes: usize = chat.iter().map(|message| message.content.len()).sum();
        if bytes > ALWAYS_RENDERED_BYTES.max(self.max_prompt() * MAX_CHAT_BYTES_PER_TOKEN) {
            return Err(invalid(&self.too_long(format_args!("{bytes} bytes"))));
        }
        template.render(chat)
    }

    fn encode_text(&self, text: &str, special: SpecialTokens) -> Result<Vec<TokenId>, String> {
        self.text.tokenizer.encode(text, special, self.max_prompt()).map_err(|error| match error {
            EncodeError::TooLong { .. } => self.too_long(error),
            EncodeError::Unencodable(_) => error.to_string(),
        })
    }

    fn check_prompt(&self, ids: &[TokenId]) -> Result<(), String> {
        match ids.len() {
            0 => Err("must not be empty".into()),
            count if count > self.max_prompt() => {
                Err(self.too_long(format_args!("{count} tokens")))
            }
            _ => self.check_ids(ids),
        }
    }

    fn check_ids(&self, ids: &[TokenId]) -> Result<(), String> {
        let size = self.limits.vocab_size;
        match ids.iter().find(|&&id| id as usize >= size) {
            Some(id) => Err(format!("token id {id} is outside the vocabulary of {size} tokens")),
            None => Ok(()),
        }
    }

    /// Clients recognise an overflow by the first four words.
    fn too_long(&self, size: impl Display) -> String {
        let limit = self.limits.max_sequence_tokens;
        format!("prompt is too long: {size}, but prompt and reply must fit in {limit} tokens")
    }

    /// Leaves room for one token of reply.
    fn max_prompt(&self) -> usize {
        self.limits.max_sequence_tokens.saturating_sub(1)
    }

    fn conversion_limit(&self) -> usize {
        self.limits.max_sequence_tokens.max(ALWAYS_CONVERTED_TOKENS)
    }
}
