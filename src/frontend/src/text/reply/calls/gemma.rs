//! `<|tool_call>call:f{x:1,y:<|"|>a<|"|>}<tool_call|>`
//!
//! The arguments are JSON with bare keys, and with unescaped strings between two markers. JSON's
//! own keys and strings are read too: a grammar writes those where it cannot check the others.

use std::mem::take;

use super::json::{Progress, escaped};
use super::python::Literal;
use super::{CallParser, Sink, Symbol, is_name_letter};

pub const OPEN: &str = "<|tool_call>";
pub const CLOSE: &str = "<tool_call|>";
pub const QUOTE: &str = "<|\"|>";
pub const BEFORE_NAME: &str = "call:";
/// The model ends its turn by opening the first result.
pub const RESULT: &str = "<|tool_response>";

pub(super) enum Gemma {
    Text,
    Name(String),
    Arguments(Object),
    AfterCall,
}

impl CallParser for Gemma {
    fn push(&mut self, symbol: Symbol, sink: &mut Sink) {
        let letter = symbol.char_or_nul();
        match self {
            Self::Text if symbol.is(OPEN) => *self = Self::Name(String::new()),
            Self::Text => return sink.text(symbol),
            Self::Name(name) if name.is_empty() && symbol.is_blank() => {}
            Self::Name(name) if is_name_letter(letter) => name.push(letter),
            Self::Name(name)
                if letter == '{'
                    && sink.open_call(name.strip_prefix(BEFORE_NAME).unwrap_or(name)) =>
            {
                *self = Self::Arguments(Object::default());
                return self.push(symbol, sink);
            }
            Self::Arguments(object) => {
                let progress = object.push(symbol, sink);
                if progress != Progress::More {
                    *self = Self::AfterCall;
                }
                if progress == Progress::Broken {
                    self.push(symbol, sink);
                }
                return;
            }
            Self::AfterCall if symbol.is_blank() => return,
            Self::AfterCall if symbol.is(CLOSE) => return *self = Self::Text,
            _ => {
                *self = Self::Text;
                sink.release();
                return self.push(symbol, sink);
            }
        }
        sink.hold(symbol);
    }

    fn is_in_text(&self) -> bool {
        matches!(self, Self::Text)
    }
}

/// Streams the arguments as JSON.
#[derive(Default)]
pub(super) struct Object {
    literal: Literal,
    open_brackets: Vec<char>,
    place: Place,
}

#[derive(Default)]
enum Place {
    #[default]
    Json,
    BeforeKey,
    BareKey(String),
    Quoted,
}

impl Object {
    fn push(&mut self, symbol: Symbol, sink: &mut Sink) -> Progress {
        let letter = symbol.char_or_nul();
        let json = match &mut self.place {
            Place::Quoted if !symbol.is(QUOTE) => escaped(symbol.spelling()),
            Place::Quoted => self.go_to(Place::Json, "\""),
            _ if self.literal.in_string() => {
                self.go_to(Place::Json, &String::from_iter(symbol.spelling()))
            }
            Place::Json | Place::BeforeKey if symbol.is(QUOTE) => self.go_to(Place::Quoted, "\""),
            _ if symbol.is_marker() => return Progress::Broken,
            Place::BareKey(key) if letter == ':' => {
                let key = escaped(take(key).trim_end().chars());
                self.go_to(Place::Json, &format!("\"{key}\":"))
            }
            Place::BareKey(key) => {
                key.push(letter);
                String::new()
            }
            Place::BeforeKey if symbol.is_blank() => String::new(),
            Place::BeforeKey if !"\"'}".contains(letter) => {
                self.go_to(Place::BareKey(letter.into()), "")
            }
            Place::Json | Place::BeforeKey => {
                let place = self.place_after(letter);
                self.go_to(place, &letter.to_string())
            }
        };
        sink.arguments(json.chars());
        if !self.literal.may_end() {
            return Progress::More;
        }
        sink.complete_call();
        Progress::Done
    }

    fn place_after(&mut self, letter: char) -> Place {
        match letter {
            '{' | '[' => self.open_brackets.push(letter),
            '}' | ']' => _ = self.open_brackets.pop(),
            _ => {}
        }
        let is_in_object = self.open_brackets.last() == Some(&'{');
        if is_in_object && "{,".contains(letter) { Place::BeforeKey } else { Place::Json }
    }

    /// Returns the JSON for `text`.
    fn go_to(&mut self, place: Place, text: &str) -> String {
        self.place = place;
        text.chars().map(|letter| self.literal.push(letter)).collect()
    }
}
