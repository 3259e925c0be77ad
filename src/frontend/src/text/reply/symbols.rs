//! Text as the parsers see it: characters and markers.

use crate::request::TokenId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symbol {
    Char(char),
    Marker(Marker),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub text: &'static str,
    /// Set if it is a special token. Ordinary tokens that spell the same text are then just text.
    pub token: Option<TokenId>,
}

impl Symbol {
    pub fn is(self, text: &str) -> bool {
        matches!(self, Self::Marker(marker) if marker.text == text)
    }

    pub fn is_marker(self) -> bool {
        matches!(self, Self::Marker(_))
    }

    pub fn is_blank(self) -> bool {
        matches!(self, Self::Char(letter) if letter.is_ascii_whitespace())
    }

    /// Returns the character, or for a marker NUL, which means nothing in any syntax of calls.
    pub fn char_or_nul(self) -> char {
        if let Self::Char(letter) = self { letter } else { '\0' }
    }

    /// The symbol as plain text, where it has no special meaning. A special token gives no text.
    pub fn chars(self) -> impl Iterator<Item = char> {
        let (letter, text) = match self {
            Self::Char(letter) => (Some(letter), ""),
            Self::Marker(Marker { text, token: None }) => (None, text),
            Self::Marker(_) => (None, ""),
        };
        letter.into_iter().chain(text.chars())
    }

    /// The symbol as a value quotes it, even if it is a special token.
    pub fn spelling(self) -> impl Iterator<Item = char> {
        match self {
            Self::Marker(marker) => Self::Marker(Marker { token: None, ..marker }).chars(),
            letter => letter.chars(),
        }
    }
}

/// Finds the markers that are written as text. None of them may start with another.
pub struct Scanner {
    markers: Vec<Marker>,
    /// Text that may be the start of a marker.
    held: String,
}

impl Scanner {
    pub fn new(markers: &[Marker]) -> Self {
        let markers = markers.iter().copied().filter(|marker| marker.token.is_none()).collect();
        Self { markers, held: String::new() }
    }

    pub fn push(&mut self, text: &str) -> Vec<Symbol> {
        let mut symbols = Vec::new();
        for letter in text.chars() {
            self.held.push(letter);
            while !self.held.is_empty() {
                match self.markers.iter().find(|marker| marker.text.starts_with(&self.held)) {
                    Some(&marker) if marker.text == self.held => {
                        self.held.clear();
                        symbols.push(Symbol::Marker(marker));
                    }
                    Some(_) => break,
                    None => symbols.push(Symbol::Char(self.held.remove(0))),
                }
            }
        }
        symbols
    }

    pub fn finish(&mut self) -> Vec<Symbol> {
        self.held.drain(..).map(Symbol::Char).collect()
    }
}
