//! Prompts to token ids that the engine can trust. All of it may be slow, so callers offload it.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;

use crate::request::{Chat, Failure, Limits, Piece, Prompt, TokenId};
use crate::text::{Detokenizer, EncodeError, ModelText, RenderedChat, SpecialTokens, Start};

/// Rendering copies a chat several times, so one that is far too large is refused unrendered.
/// Real text has about four bytes a token.
const MAX_CHAT_BYTES_PER_TOKEN: usize = 64;
const ALWAYS_RENDERED_BYTES: usize = 1 << 20;

/// Callers tokenise to learn whether a text fits, so this limit is above a small context.
const ALWAYS_CONVERTED_TOKENS: usize = 1 << 17;

/// Without a system prompt, chats share only a header, which is not worth a checkpoint.
const MIN_OPENING_TOKENS: usize = 16;

pub struct EncodedPrompt {
    pub ids: Vec<TokenId>,
    /// As in [`crate::request::Request::branch_points`].
    pub branch_points: Vec<usize>,
}

pub struct PromptEncoder {
    pub text: Arc<ModelText>,
    pub limits: Limits,
}

impl PromptEncoder {
    pub fn encode(&self, prompt: Prompt) -> Result<EncodedPrompt, Failure> {
        let field = prompt.field();
        let unbranched = |ids| EncodedPrompt { ids, branch_points: Vec::new() };
        let encoded = match prompt {
            Prompt::Text(text) => self.encode_text(&text, SpecialTokens::Add).map(unbranched),
            Prompt::Tokens(ids) => Ok(unbranched(ids)),
            Prompt::Mixed(pieces) => self.encode_mixed(pieces).map(unbranched),
            Prompt::Chat(chat) => self.encode_chat(&self.render(chat)?),
        };
        encoded
            .and_then(|encoded| self.check_prompt(&encoded.ids).map(|()| encoded))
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

    pub fn detokenize(&self, ids: &[TokenId]) -> Result<String, Failure> {
        let limit = self.conversion_limit();
        if ids.len() > limit {
            let problem = format!("{} tokens, but the limit is {limit}", ids.len());
            return Err(Failure::invalid("token_ids", problem));
        }
        self.check_ids(ids).map_err(|problem| Failure::invalid("token_ids", problem))?;
        let vocabulary = self.text.tokenizer.vocabulary();
        let mut text = Detokenizer::new(vocabulary, Start::NewText);
        let whole: String = ids.iter().map(|&id| text.push(vocabulary.bytes(id))).collect();
        Ok(whole + &text.finish())
    }

    pub fn render(&self, chat: Chat) -> Result<RenderedChat, Failure> {
        let chat = chat.messages;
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
        let ids = self.text.tokenizer.encode(text, special, self.max_prompt());
        ids.map_err(|error| self.explain(error))
    }

    fn encode_mixed(&self, pieces: Vec<Piece>) -> Result<Vec<TokenId>, String> {
        let mut ids = Vec::new();
        for (at, piece) in pieces.into_iter().enumerate() {
            let special = if at == 0 { SpecialTokens::Add } else { SpecialTokens::AsWritten };
            match piece {
                Piece::Token(id) => ids.push(id),
                Piece::Text(text) => ids.extend(self.encode_text(&text, special)?),
            }
            if ids.len() > self.max_prompt() {
                return Err(self.too_long(format_args!("at least {} tokens", ids.len())));
            }
        }
        Ok(ids)
    }

    /// Adds no BOS, because the template writes it.
    fn encode_chat(&self, chat: &RenderedChat) -> Result<EncodedPrompt, String> {
        let marks = [chat.opening_bytes, chat.history_bytes];
        let encoded = self.text.tokenizer.encode_marked(&chat.text, marks, self.max_prompt());
        let (ids, [opening, history]) = encoded.map_err(|error| self.explain(error))?;
        let opening = (opening >= MIN_OPENING_TOKENS).then_some(opening);
        let inside = opening.into_iter().chain([history]).filter(|at| (1..ids.len()).contains(at));
        let branch_points = Vec::from_iter(inside.collect::<BTreeSet<_>>());
        Ok(EncodedPrompt { ids, branch_points })
    }

    fn explain(&self, error: EncodeError) -> String {
        match error {
            EncodeError::TooLong { .. } => self.too_long(error),
            EncodeError::Unencodable(_) => error.to_string(),
        }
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

    pub fn check_ids(&self, ids: &[TokenId]) -> Result<(), String> {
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
