//! Converts text to token ids.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, anyhow};
use slabserve_files::gguf::{Gguf, is_gguf};
use tokenizers::{
    AddedToken, Encoding, Model, NormalizerWrapper, OffsetType, PostProcessor, PreTokenizer, Token,
    TruncationDirection, TruncationParams, truncate_encodings,
};

use super::config::{Configs, read_text};
use super::escape::{is_escape, unescape, unescape_normalized};
use super::{Vocabulary, gguf, tekken};
use crate::request::TokenId;

/// Tokenising takes about a hundred times the text's size in memory, so longer texts are first
/// measured in windows of this size.
const WINDOW_BYTES: usize = 64 << 10;

/// An upper bound on the tokens that cutting a text in two can add to its count.
const TOKENS_PER_CUT: usize = 64;

/// Real text has fewer bytes than this for each token.
const USUAL_TOKEN_BYTES: usize = 8;

pub struct Tokenizer {
    encoder: tokenizers::Tokenizer,
    vocabulary: Vocabulary,
}

/// One text of an encoder's input, without special tokens.
#[derive(Clone)]
pub struct Segment(Encoding);

/// One or two segments, with the special tokens around them.
pub struct JoinedSegments {
    pub ids: Vec<TokenId>,
    /// The first token of type 1, if there is one.
    pub second_segment: Option<usize>,
    pub is_truncated: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SpecialTokens {
    /// Add the special tokens that the tokenizer puts around a text, such as BOS.
    Add,
    /// Keep only the special tokens that the text spells out, as a rendered chat does.
    AsWritten,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EncodeError {
    #[error("at least {at_least} tokens")]
    TooLong { at_least: usize },
    #[error("cannot be tokenised: {0}")]
    Unencodable(String),
}

impl Tokenizer {
    /// Loads the tokenizer of the model in `dir`, which may also be a GGUF file.
    pub fn load(dir: &Path) -> anyhow::Result<Self> {
        if is_gguf(dir) {
            let json = gguf::tokenizer_json(&Gguf::open(dir)?.metadata)?;
            return Self::parse(&json, Vec::new()).map_err(|error| {
                anyhow!("cannot load the tokenizer of {}: {error}", dir.display())
            });
        }
        let tekken = tekken::find(dir);
        let path = &tekken.clone().unwrap_or_else(|| dir.join("tokenizer.json"));
        let mut json =
            read_text(path)?.with_context(|| format!("{} is missing", path.display()))?;
        if tekken.is_some() {
            json = tekken::to_tokenizer_json(&json)
                .with_context(|| format!("cannot load {}", path.display()))?;
        }
        Self::parse(&json, Configs::read(dir)?.added_tokens())
            .map_err(|error| anyhow!("cannot load {}: {error}", path.display()))
    }

    fn parse(json: &str, mut configured: Vec<AddedToken>) -> tokenizers::Result<Self> {
        let mut encoder: tokenizers::Tokenizer = json.parse()?;
        // transformers ignores these two settings; obeying them would cut prompts silently.
        encoder.with_truncation(None)?.with_padding(None);
        // It also adds the tokens that only the configuration names, at the next free ids.
        let added = encoder.get_added_vocabulary().get_vocab();
        let mut seen: HashSet<_> = added.keys().cloned().collect();
        configured.retain(|token| seen.insert(token.content.clone()));
        if !configured.is_empty() {
            encoder.add_tokens(configured)?;
        }
        Ok(Self { vocabulary: Vocabulary::of(&encoder)?, encoder })
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    pub fn id_of(&self, token: &str) -> Option<TokenId> {
        self.encoder.token_to_id(token)
    }

    pub(super) fn special_id_of(&self, token: &str) -> Option<TokenId> {
        self.id_of(token).filter(|&id| self.vocabulary.is_special(id))
    }

    pub(super) fn added_tokens(&self) -> impl Iterator<Item = &AddedToken> {
        self.encoder.get_added_vocabulary().get_added_tokens_decoder().values()
    }

    pub(super) fn normalizer(&self) -> Option<&NormalizerWrapper> {
        self.encoder.get_normalizer()
    }

    /// Gives up early on a large text that is sure to pass `limit` tokens. Any other text is
    /// encoded in full, so the caller must still check the length.
    pub fn encode(
        &self,
        text: &str,
        special: SpecialTokens,
        limit: usize,
    ) -> Result<Vec<TokenId>, EncodeError> {
        self.refuse_if_far_too_long(text, limit)?;
        self.encode_all(text, special)
    }

    /// Encodes a rendered chat, and counts the tokens that lie wholly before each byte offset in
    /// `marks`. `limit` is as in [`encode`](Self::encode).
    pub fn encode_marked<const N: usize>(
        &self,
        text: &str,
        marks: [usize; N],
        limit: usize,
    ) -> Result<(Vec<TokenId>, [usize; N]), EncodeError> {
        self.refuse_if_far_too_long(&unescape(text), limit)?;
        let encoding = if text.contains(is_escape) {
            self.encode_escaped(text)
        } else {
            self.encoder.encode(text, false)
        };
        let encoding = encoding.map_err(unencodable)?;
        let spans = encoding.get_offsets();
        let counts = marks.map(|mark| spans.iter().take_while(|&&(_, end)| end <= mark).count());
        Ok((encoding.get_ids().to_vec(), counts))
    }

    /// The start of `text` that is enough to give its first `limit` tokens and one more.
    pub fn start_of<'a>(&self, text: &'a str, limit: usize) -> Result<&'a str, EncodeError> {
        let enough = limit.saturating_add(TOKENS_PER_CUT);
        let mut bytes = enough.saturating_mul(USUAL_TOKEN_BYTES);
        while bytes < text.len() {
            let start = &text[..text.floor_char_boundary(bytes)];
            if self.encode_all(start, SpecialTokens::AsWritten)?.len() > enough {
                return Ok(start);
            }
            bytes *= 2;
        }
        Ok(text)
    }

    /// Keeps at most one token more than `limit`, which is enough to tell that the text is too long.
    pub fn encode_segment(&self, text: &str, limit: usize) -> Result<Segment, EncodeError> {
        let encoding = self.encoder.encode_fast(self.start_of(text, limit)?, false);
        let mut encoding = encoding.map_err(unencodable)?;
        encoding.truncate(limit + 1, 0, TruncationDirection::Right);
        encoding.take_overflowing();
        Ok(Segment(encoding))
    }

    /// Cuts the longer segment first, as transformers does, until all fits in `limit` tokens. Only the
    /// special tokens may still be too many.
    pub fn join_segments(
        &self,
        Segment(first): Segment,
        second: Option<Segment>,
        limit: usize,
    ) -> Result<JoinedSegments, EncodeError> {
        let second = second.map(|Segment(it)| it);
        let added =
            self.encoder.get_post_processor().map_or(0, |it| it.added_tokens(second.is_some()));
        let is_truncated = added + first.len() + second.as_ref().map_or(0, Encoding::len) > limit;
        let cut =
            TruncationParams { max_length: limit.saturating_sub(added), ..Default::default() };
        let (mut first, mut second) =
            truncate_encodings(first, second, &cut).map_err(unencodable)?;
        second.iter_mut().chain([&mut first]).for_each(|it| drop(it.take_overflowing()));
        let joined = self.encoder.post_process(first, second, true).map_err(unencodable)?;
        let second_segment = joined.get_type_ids().iter().position(|&kind| kind == 1);
        Ok(JoinedSegments { ids: joined.get_ids().to_vec(), second_segment, is_truncated })
    }

    /// The tokenizer's own steps, with the escapes taken out once it has found the added tokens.
    fn encode_escaped(&self, text: &str) -> tokenizers::Result<Encoding> {
        let added = self.encoder.get_added_vocabulary();
        let mut pieces = added.extract_and_normalize(self.normalizer(), text);
        pieces.normalize(|piece| {
            unescape_normalized(piece);
            Ok(())
        })?;
        if let Some(pre_tokenizer) = self.encoder.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|word| self.encode_word(word.get()))?;
        self.encoder.post_process(pieces.into_encoding(None, 0, OffsetType::Byte)?, None, false)
    }

    /// A model may have an added token among its own pieces. That one is spelt letter by letter.
    fn encode_word(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let model = self.encoder.get_model();
        let added = self.encoder.get_added_vocabulary().get_added_tokens_decoder();
        let mut tokens = Vec::new();
        for token in model.tokenize(word)? {
            let (start, end) = token.offsets;
            let spelling = added.get(&token.id).map(|added| added.content.as_str());
            // The unknown token stands for other text, and runs of spaces control nothing.
            let is_typed =
                |&it: &&str| word.get(start..end) == Some(it) && it.contains(char::is_alphanumeric);
            let Some(spelling) = spelling.filter(is_typed) else {
                tokens.push(token);
                continue;
            };
            for (at, letter) in spelling.char_indices() {
                let offsets = (start + at, start + at + letter.len_utf8());
                let pieces = model.tokenize(&word[offsets.0..offsets.1])?;
                tokens.extend(pieces.into_iter().map(|piece| Token { offsets, ..piece }));
            }
        }
        Ok(tokens)
    }

    fn refuse_if_far_too_long(&self, text: &str, limit: usize) -> Result<(), EncodeError> {
        let mut unmeasured = text;
        let mut at_least = 0;
        while unmeasured.len() > WINDOW_BYTES && at_least + unmeasured.len() > limit {
            let (window, rest) = unmeasured.split_at(unmeasured.floor_char_boundary(WINDOW_BYTES));
            let tokens = self.encode_all(window, SpecialTokens::AsWritten)?.len();
            at_least += tokens.saturating_sub(TOKENS_PER_CUT);
            if at_least > limit {
                return Err(EncodeError::TooLong { at_least });
            }
            unmeasured = rest;
        }
        Ok(())
    }

    fn encode_all(&self, text: &str, special: SpecialTokens) -> Result<Vec<TokenId>, EncodeError> {
        let encoding = self.encoder.encode_fast(text, special == SpecialTokens::Add);
        Ok(encoding.map_err(unencodable)?.get_ids().to_vec())
    }
}

fn unencodable(error: tokenizers::Error) -> EncodeError {
    EncodeError::Unencodable(error.to_string())
}
