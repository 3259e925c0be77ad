//! The raw bytes of every token.
//!
//! The tokenizers crate decodes only to `String`, which loses a token that is part of a character.
//! With this table, decoding is concatenation.

use std::collections::HashSet;

use tokenizers::{Decoder, DecoderWrapper};

use crate::request::TokenId;

pub struct Vocabulary {
    /// Each token's bytes, indexed by id.
    tokens: Vec<Box<[u8]>>,
    special: HashSet<TokenId>,
    /// What the tokenizer puts before a text.
    bos: Option<TokenId>,
    pads_first_word: bool,
}

impl Vocabulary {
    pub(super) fn of(tokenizer: &tokenizers::Tokenizer) -> tokenizers::Result<Self> {
        let decoder = tokenizer.get_decoder();
        let byte_level = has_stage(decoder, |stage| matches!(stage, DecoderWrapper::ByteLevel(_)));
        let fallback = has_stage(decoder, |stage| matches!(stage, DecoderWrapper::ByteFallback(_)));
        let added = tokenizer.get_added_tokens_decoder();
        let special: HashSet<TokenId> =
            added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id).collect();

        let pieces = tokenizer.get_vocab(true);
        let size = pieces.values().max().map_or(0, |&last| last as usize + 1);
        let mut tokens = vec![Box::default(); size];
        for (piece, id) in pieces {
            let bytes = if special.contains(&id) || byte_level && added.contains_key(&id) {
                piece.into_bytes()
            } else if byte_level {
                let bytes: Option<Vec<u8>> = piece.chars().map(byte_level_byte).collect();
                bytes.unwrap_or_else(|| piece.into_bytes())
            } else if let Some(byte) = fallback_byte(&piece).filter(|_| fallback) {
                vec![byte]
            } else {
                text_after_a_word(decoder, piece)?.into_bytes()
            };
            tokens[id as usize] = bytes.into_boxed_slice();
        }

        let spaced_word =
            tokens.iter().position(|bytes| matches!(**bytes, [b' ', b'a'..=b'z', ..]));
        let pads_first_word = match spaced_word {
            Some(id) => !tokenizer.decode(&[id as TokenId], false)?.starts_with(' '),
            None => false,
        };
        let bos = tokenizer.encode_fast("a", true)?.get_ids().first().copied();
        let bos = bos.filter(|id| special.contains(id));
        Ok(Self { tokens, special, bos, pads_first_word })
    }

    pub fn size(&self) -> usize {
        self.tokens.len()
    }

    /// Returns no bytes for an id that the tokenizer lacks: many models pad their logits beyond it.
    pub fn bytes(&self, id: TokenId) -> &[u8] {
        self.tokens.get(id as usize).map_or(&[], |bytes| bytes)
    }

    pub fn is_special(&self, id: TokenId) -> bool {
        self.special.contains(&id)
    }

    pub fn is_bos(&self, id: TokenId) -> bool {
        self.bos == Some(id)
    }

    /// SentencePiece puts a space before the first word of a text, which decoding must remove.
    pub(super) fn pads_first_word(&self) -> bool {
        self.pads_first_word
    }
}

fn has_stage(decoder: Option<&DecoderWrapper>, wanted: fn(&DecoderWrapper) -> bool) -> bool {
    match decoder {
        Some(DecoderWrapper::Sequence(sequence)) => {
            sequence.get_decoders().iter().any(|stage| has_stage(Some(stage), wanted))
        }
        other => other.is_some_and(wanted),
    }
}

/// Byte-level BPE writes a printable Latin-1 byte as itself, and the rest in order from U+0100.
pub(super) fn byte_level_byte(letter: char) -> Option<u8> {
    let byte = match u32::from(letter) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    u8::try_from(byte).ok()
}

/// SentencePiece writes a lone byte as `<0xE2>`.
fn fallback_byte(piece: &str) -> Option<u8> {
    let digits = piece.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 2)
}

/// Decoders trim the start of a text, so a piece shows its own spaces only behind another.
fn text_after_a_word(
    decoder: Option<&DecoderWrapper>,
    piece: String,
) -> tokenizers::Result<String> {
    const WORD: &str = "a";
    let Some(decoder) = decoder else { return Ok(format!(" {piece}")) };
    let text = decoder.decode(vec![WORD.to_owned(), piece])?;
    Ok(text.strip_prefix(WORD).unwrap_or(&text).to_owned())
}
