//! `<|tool_call>call:f{x:1,y:<|"|>a<|"|>}<tool_call|>`
//!
//! The arguments are JSON with bare keys, and with unescaped strings between two markers. JSON's
//! own keys and strings are read too: a grammar writes those where it cannot check the others.

use std::mem::take;

use super::json::{Progress, escaped};
use super::python::Literal;
use super::{CallParser, Sink, Symbol, follow_arguments, is_name_letter};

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
                return follow_arguments(self, Self::AfterCall, progress, symbol, sink);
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

    fn finish(&mut self, is_cut: bool, sink: &mut Sink) {
        if let Self::Arguments(object) = self {
            object.finish(is_cut, sink);
        }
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
    is_after_digit: bool,
}

#[derive(Default)]
enum Place {
    #[default]
    Json,
    BeforeKey,
    BareKey(String),
    /// A word, which is a string unless it is a constant.
    BareValue(String),
    /// With the text that may be the end of a call whose string was never closed.
    Quoted(String),
}

impl Object {
    fn push(&mut self, symbol: Symbol, sink: &mut Sink) -> Progress {
        let letter = symbol.char_or_nul();
        let json = match &mut self.place {
            Place::Quoted(held) if symbol.is(CLOSE) || "}]".contains(letter) => {
                held.extend(symbol.spelling());
                String::new()
            }
            Place::Quoted(held) if !symbol.is(QUOTE) => {
                escaped(take(held).chars().chain(symbol.spelling()))
            }
            Place::Quoted(held) => escaped(take(held).chars()) + &self.go_to(Place::Json, "\""),
            Place::BareValue(word) if !symbol.is_marker() && !",}]".contains(letter) => {
                word.push(letter);
                String::new()
            }
            Place::BareValue(word) => {
                let value = value_of(take(word).trim_end());
                sink.arguments(self.go_to(Place::Json, &value).chars());
                return self.push(symbol, sink);
            }
            _ if self.literal.in_string() => {
                self.go_to(Place::Json, &String::from_iter(symbol.spelling()))
            }
            Place::Json | Place::BeforeKey if symbol.is(QUOTE) => {
                self.go_to(Place::Quoted(String::new()), "\"")
            }
            _ if symbol.is(CLOSE) => {
                self.close_brackets(sink);
                return Progress::Broken;
            }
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
            // A letter after a digit is a number's exponent.
            Place::Json if letter.is_alphabetic() && !self.is_after_digit => {
                self.go_to(Place::BareValue(letter.into()), "")
            }
            Place::Json | Place::BeforeKey => {
                let place = self.place_after(letter);
                self.go_to(place, &letter.to_string())
            }
        };
        self.is_after_digit = letter.is_ascii_digit();
        sink.arguments(json.chars());
        if !self.literal.may_end() {
            return Progress::More;
        }
        sink.complete_call();
        Progress::Done
    }

    fn finish(&mut self, is_cut: bool, sink: &mut Sink) {
        match take(&mut self.place) {
            Place::Quoted(held) if !is_cut && held.ends_with(CLOSE) => {
                sink.arguments(self.go_to(Place::Json, "\"").chars());
                self.close_brackets(sink);
            }
            Place::Quoted(held) => sink.arguments(escaped(held.chars()).chars()),
            Place::BareValue(word) => sink.arguments(word.chars()),
            _ => {}
        }
    }

    fn close_brackets(&mut self, sink: &mut Sink) {
        while let Some(open) = self.open_brackets.pop() {
            sink.arguments(self.go_to(Place::Json, if open == '{' { "}" } else { "]" }).chars());
        }
        sink.complete_call();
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

fn value_of(word: &str) -> String {
    let is_constant = ["true", "false", "null", "True", "False", "None"].contains(&word);
    if is_constant { word.to_owned() } else { format!("\"{}\"", escaped(word.chars())) }
}
