//! `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`, a line for each tag
//! and value. Only the tool's schema tells whether that 1 is a number or a string.
//!
//! A JSON object may stand in for the parameters: a grammar writes that where it cannot check them
//! one by one.

use std::mem::take;

use serde_json::Value;

use super::hermes::{CLOSE, OPEN};
use super::json::{Arguments, Progress, escaped};
use super::python::Literal;
use super::{CallParser, Sink, Symbol, is_name_letter};
use crate::text::schema_types::{Types, types_of_property};

pub const FUNCTION: &str = "<function=";
pub const END_FUNCTION: &str = "</function>";
pub const PARAMETER: &str = "<parameter=";
pub const END_PARAMETER: &str = "</parameter>";
pub const MARKERS: &[&str] = &[OPEN, CLOSE, FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER];

pub(super) enum QwenXml {
    Text,
    BeforeName,
    Name(String),
    Body { name: String, is_empty: bool },
    Key { name: String, is_first: bool, key: String },
    Value { name: String, value: Parameter },
    Json(Arguments),
    AfterCall,
}

impl CallParser for QwenXml {
    fn push(&mut self, symbol: Symbol, sink: &mut Sink) {
        let letter = symbol.char_or_nul();
        match self {
            Self::Text if symbol.is(OPEN) => {
                *self = Self::BeforeName;
                sink.hold(symbol);
            }
            Self::Text => sink.text(symbol),
            Self::BeforeName if symbol.is_blank() => sink.hold(symbol),
            Self::BeforeName | Self::AfterCall if symbol.is(FUNCTION) => {
                *self = Self::Name(String::new());
                sink.hold(symbol);
            }
            Self::Name(name) if is_name_letter(letter) => {
                name.push(letter);
                sink.hold(symbol);
            }
            Self::Name(name) if letter == '>' && sink.open_call(name) => {
                *self = Self::Body { name: take(name), is_empty: true };
            }
            Self::Body { .. } | Self::AfterCall if symbol.is_blank() => {}
            Self::Body { name, is_empty } if symbol.is(PARAMETER) => {
                *self = Self::Key { name: take(name), is_first: *is_empty, key: String::new() };
                sink.hold(symbol);
            }
            Self::Body { is_empty, .. } if symbol.is(END_FUNCTION) || symbol.is(CLOSE) => {
                sink.arguments(if *is_empty { "{}" } else { "}" }.chars());
                sink.complete_call();
                *self = if symbol.is(CLOSE) { Self::Text } else { Self::AfterCall };
            }
            Self::Body { is_empty: true, .. } if letter == '{' => {
                *self = Self::Json(Arguments::default());
                self.push(symbol, sink);
            }
            Self::Key { name, is_first, key } if letter == '>' => {
                let before = if *is_first { '{' } else { ',' };
                sink.discard();
                sink.arguments(format!("{before}\"{}\":", escaped(key.chars())).chars());
                *self = Self::Value { value: Parameter::open(name, key, sink), name: take(name) };
            }
            Self::Key { key, .. } if !symbol.is_marker() => {
                key.push(letter);
                sink.hold(symbol);
            }
            Self::Value { name, value } if symbol.is(END_PARAMETER) => {
                value.close(sink);
                *self = Self::Body { name: take(name), is_empty: false };
            }
            Self::Value { value, .. } => symbol.chars().for_each(|it| value.push(it, sink)),
            Self::Json(arguments) => match arguments.push(symbol, sink) {
                Progress::More => {}
                Progress::Done | Progress::Broken => *self = Self::AfterCall,
            },
            Self::AfterCall if symbol.is(END_FUNCTION) => {}
            Self::AfterCall if symbol.is(CLOSE) => *self = Self::Text,
            _ => {
                *self = Self::Text;
                sink.release();
                self.push(symbol, sink);
            }
        }
    }

    fn finish(&mut self, sink: &mut Sink) {
        if let Self::Value { value, .. } = self {
            sink.arguments(escaped(value.held.drain(..)).chars());
        }
    }
}

/// A string value is streamed. Any other value is held until it can be read whole.
pub(super) struct Parameter {
    types: Types,
    has_begun: bool,
    held: String,
}

impl Parameter {
    fn open(tool: &str, key: &str, sink: &mut Sink) -> Self {
        let schema = sink.tool(tool).and_then(|tool| tool.parameters.as_ref());
        let types = schema.map(|schema| types_of_property(schema, key)).unwrap_or_default();
        sink.arguments(types.is_only_string().then_some('"'));
        Self { types, has_begun: false, held: String::new() }
    }

    /// The first and the last line break belong to the tags.
    fn push(&mut self, letter: char, sink: &mut Sink) {
        if !std::mem::replace(&mut self.has_begun, true) && letter == '\n' {
            return;
        }
        self.held.push(letter);
        if self.types.is_only_string() {
            let certain = self.held.len() - usize::from(letter == '\n');
            sink.arguments(escaped(self.held.drain(..certain)).chars());
        }
    }

    fn close(&mut self, sink: &mut Sink) {
        if self.types.is_only_string() {
            return sink.arguments(['"']);
        }
        let text = self.held.strip_suffix('\n').unwrap_or(&self.held);
        let fits = |json: &String| {
            serde_json::from_str(json).is_ok_and(|value| self.types.allow_unquoted(&value))
        };
        let json = [text.trim().to_owned(), Literal::convert(text)].into_iter().find(fits);
        sink.arguments(json.unwrap_or_else(|| Value::from(text).to_string()).chars());
    }
}
