//! Turns prompts into validated token ids. All of it may be slow, so callers offload it.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;

use super::tools::check_tools;
use crate::media::{Depth, Vision};
use crate::request::{
    Chat, ChatEnding, Failure, Format, ImageInput, Limits, Piece, Prompt, TokenId,
    check_value_count,
};
use crate::text::{
    ChatTemplate, Detokenizer, EncodeError, ModelText, RenderedChat, ReplyShape, SpecialTokens,
    Start, unescape,
};

/// Rendering copies a chat several times, so one that is far too large is refused unrendered.
/// Real text has about four bytes a token.
const MAX_CHAT_BYTES_PER_TOKEN: usize = 64;
const ALWAYS_RENDERED_BYTES: usize = 1 << 20;

/// Callers tokenise to learn whether a text fits, so this limit is above a small context.
const ALWAYS_CONVERTED_TOKENS: usize = 1 << 17;

/// Without a system prompt, chats share only a header, which is not worth a snapshot.
const MIN_OPENING_TOKENS: usize = 16;

pub struct EncodedPrompt {
    pub ids: Vec<TokenId>,
    pub images: Vec<ImageInput>,
    /// As in [`crate::request::Request::branch_points`].
    pub branch_points: Vec<usize>,
    pub reply_shape: ReplyShape,
}

#[derive(Clone)]
pub struct Preprocessor {
    pub text: Arc<ModelText>,
    pub limits: Limits,
    pub vision: Option<Arc<Vision>>,
}

impl Preprocessor {
    pub fn encode(&self, prompt: Prompt, has_format: bool) -> Result<EncodedPrompt, Failure> {
        let field = prompt.field();
        let invalid = |problem| Failure::invalid(field, problem);
        let raw = |ids: Vec<TokenId>| EncodedPrompt {
            reply_shape: ReplyShape::raw(&self.text.tokenizer, &ids, has_format),
            images: Vec::new(),
            branch_points: Vec::new(),
            ids,
        };
        let encoded = match prompt {
            Prompt::Text(text) => {
                raw(self.encode_text(&text, SpecialTokens::Add).map_err(invalid)?)
            }
            Prompt::Tokens(ids) => raw(ids),
            Prompt::Mixed(pieces) => raw(self.encode_mixed(pieces).map_err(invalid)?),
            Prompt::Chat(chat) => {
                // No file is decoded if the headers of the others show that the prompt is refused.
                if chat.attachments().nth(1).is_some() {
                    let sized =
                        self.encode_chat(&chat, has_format, self.max_prompt(), Depth::Header);
                    self.check_prompt(&sized?.ids).map_err(invalid)?;
                }
                self.encode_chat(&chat, has_format, self.max_prompt(), Depth::Pixels)?
            }
        };
        self.check_prompt(&encoded.ids).map_err(invalid)?;
        Ok(encoded)
    }

    pub fn tokenize(&self, text: &str, add_special: bool) -> Result<Vec<TokenId>, Failure> {
        let special = if add_special { SpecialTokens::Add } else { SpecialTokens::AsWritten };
        let limit = self.conversion_limit();
        self.text.tokenizer.encode(text, special, limit).map_err(|it| self.unconverted("text", it))
    }

    fn unconverted(&self, field: &str, error: EncodeError) -> Failure {
        let limit = self.conversion_limit();
        match error {
            EncodeError::TooLong { .. } => {
                Failure::invalid(field, format!("{error}, but the limit is {limit}"))
            }
            EncodeError::Unencodable(_) => Failure::invalid(field, error.to_string()),
        }
    }

    /// Counts the tokens of a chat that may be longer than the context.
    pub fn count_tokens(&self, chat: &Chat) -> Result<usize, Failure> {
        if chat.has_media() {
            let encoded = self.encode_chat(chat, false, self.conversion_limit(), Depth::Header)?;
            return Ok(encoded.ids.len());
        }
        let limit = self.conversion_limit();
        let encoded = self.text.tokenizer.encode_marked(&self.render(chat)?.text, [], limit);
        encoded.map(|(ids, _)| ids.len()).map_err(|error| self.unconverted("messages", error))
    }

    /// Returns `None` for a chat of text alone.
    pub fn vision_for(&self, chat: &Chat) -> Result<Option<&Vision>, Failure> {
        let text_only =
            || Failure::invalid("messages", "this model takes only text, not images or video");
        chat.has_media().then(|| self.vision.as_deref().ok_or_else(text_only)).transpose()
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

    pub fn render(&self, chat: &Chat) -> Result<RenderedChat, Failure> {
        let (template, bytes) = (self.template()?, chat.bytes());
        if chat.messages.is_empty() {
            return Err(Failure::invalid("messages", "must not be empty"));
        }
        // Rendering parses tool call arguments, and no API's own limit sees inside a string.
        let calls = chat.messages.iter().flat_map(|message| &message.tool_calls);
        check_value_count("messages", calls.map(|call| call.arguments.as_bytes()))?;
        if bytes
            > ALWAYS_RENDERED_BYTES.max(self.max_prompt().saturating_mul(MAX_CHAT_BYTES_PER_TOKEN))
        {
            return Err(Failure::invalid("messages", self.too_long(format_args!("{bytes} bytes"))));
        }
        check_tools(chat)?;
        template.render(chat)
    }

    /// Each image or video is left as one placeholder.
    pub fn render_with_placeholders(&self, chat: &Chat) -> Result<String, Failure> {
        let (vision, text) = (self.vision_for(chat)?, self.render(chat)?.text);
        Ok(unescape(&vision.map(|vision| vision.with_placeholders(&text)).unwrap_or(text)))
    }

    fn template(&self) -> Result<&ChatTemplate, Failure> {
        self.text.chat_template.as_ref().map_err(|reason| Failure::invalid("messages", reason))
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
    fn encode_chat(
        &self,
        chat: &Chat,
        has_format: bool,
        limit: usize,
        depth: Depth,
    ) -> Result<EncodedPrompt, Failure> {
        let has_begun = chat.messages.last().is_some_and(|last| !last.content.is_empty());
        if has_format && chat.ending == ChatEnding::LastWords && has_begun {
            return Err(Failure::invalid(
                Format::FIELD,
                "cannot be combined with a reply that continues the last message",
            ));
        }
        let (rendered, tokenizer) = (self.render(chat)?, &self.text.tokenizer);
        let multimodal_prompt = self
            .vision_for(chat)?
            .map(|vision| vision.preprocess(chat, limit, depth))
            .transpose()?;
        let spell = |end: usize| match (&multimodal_prompt, &rendered.text[..end]) {
            (Some(multimodal_prompt), text) => Cow::Owned(multimodal_prompt.spell(text)),
            (None, text) => Cow::Borrowed(text),
        };
        let marks = [rendered.opening_bytes, rendered.history_bytes].map(|end| spell(end).len());
        let (mut ids, mut marks) = tokenizer
            .encode_marked(&spell(rendered.text.len()), marks, limit)
            .map_err(|error| Failure::invalid("messages", self.explain(error)))?;
        let images = multimodal_prompt.map(|multimodal_prompt| {
            multimodal_prompt.expand_placeholders(tokenizer, &mut ids, &mut marks)
        });
        let (images, [opening, history]) = (images.transpose()?.unwrap_or_default(), marks);

        let opening = (opening >= MIN_OPENING_TOKENS).then_some(opening);
        // Another question about the same images diverges after them.
        let points = opening.into_iter().chain(images.last().map(|it| it.tokens.end));
        let inside = points.chain([history]).filter(|at| (1..ids.len()).contains(at));
        let branch_points = Vec::from_iter(inside.collect::<BTreeSet<_>>());
        let reply_shape =
            ReplyShape::of_chat(tokenizer, self.template()?, chat, &rendered.text, has_format);
        Ok(EncodedPrompt { ids, images, branch_points, reply_shape })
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

    /// Clients recognise a context overflow by the first four words.
    fn too_long(&self, size: impl Display) -> String {
        let limit = self.limits.max_sequence_tokens;
        format!("prompt is too long: {size}, but prompt and reply must fit in {limit} tokens")
    }

    /// The longest allowed prompt, which leaves room for one token of reply.
    fn max_prompt(&self) -> usize {
        self.limits.max_sequence_tokens.saturating_sub(1)
    }

    fn conversion_limit(&self) -> usize {
        self.limits.max_sequence_tokens.max(ALWAYS_CONVERTED_TOKENS)
    }
}
