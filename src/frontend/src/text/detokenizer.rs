//! Turns token bytes into whole characters, one token at a time.

use super::Vocabulary;

/// However the bytes are split, the pieces add up to their lossy UTF-8 decoding.
pub struct Detokenizer {
    /// The bytes of an incomplete character: three bytes at most.
    unfinished: Vec<u8>,
    drop_leading_space: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// The start of a text, such as a chat reply. A space that the tokenizer puts before a first
    /// word is dropped.
    NewText,
    /// The continuation of a raw prompt, where a leading space separates two words.
    MidText,
}

impl Detokenizer {
    pub fn new(vocabulary: &Vocabulary, start: Start) -> Self {
        let drop_leading_space = start == Start::NewText && vocabulary.pads_first_word();
        Self { unfinished: Vec::new(), drop_leading_space }
    }

    /// Returns the characters that these bytes complete.
    pub fn push(&mut self, mut bytes: &[u8]) -> String {
        if !bytes.is_empty() && std::mem::take(&mut self.drop_leading_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.unfinished.extend_from_slice(bytes);
        let finished = self.unfinished.len() - unfinished_tail(&self.unfinished);
        String::from_utf8_lossy(self.unfinished.drain(..finished).as_slice()).into_owned()
    }

    pub fn is_mid_character(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// U+FFFD if the text ended inside a character.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.unfinished)).into_owned()
    }
}

/// Counts how many bytes at the end could still become a character.
fn unfinished_tail(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    match std::str::from_utf8(tail) {
        Err(error) if error.error_len().is_none() => tail.len(),
        _ => 0,
    }
}
