//! `<|tool_call_start|>[f(x=1, y='a'), g(**{"z": 2})]<|tool_call_end|>`

use std::mem::take;

use serde_json::{Map, Value};

use super::json::{Arguments, Progress};
use super::python::Literal;
use super::{CallParser, Sink, Symbol, is_name_letter};
use crate::request::ToolCall;

pub const OPEN: &str = "<|tool_call_start|>";
pub const CLOSE: &str = "<|tool_call_end|>";

pub(super) enum Lfm2 {
    Text,
    List {
        has_call: bool,
    },
    Name(String),
    /// The call opens at its first `=`, so `name` is unset for the later keys.
    Key {
        name: Option<String>,
        key: String,
    },
    Value(Literal),
    Spread(Arguments),
}

impl CallParser for Lfm2 {
    fn push(&mut self, symbol: Symbol, sink: &mut Sink) {
        let letter = symbol.char_or_nul();
        match self {
            Self::Text if symbol.is(OPEN) => *self = Self::List { has_call: false },
            Self::Text => return sink.text(symbol),
            Self::List { .. } if symbol.is_blank() || "[],)".contains(letter) => {}
            Self::List { has_call: true } if symbol.is(CLOSE) => {
                *self = Self::Text;
                return sink.discard();
            }
            Self::List { .. } if is_name_letter(letter) => *self = Self::Name(letter.into()),
            Self::Name(name) if is_name_letter(letter) => name.push(letter),
            Self::Name(name) if letter == '(' => {
                *self = Self::Key { name: Some(take(name)), key: String::new() };
            }
            Self::Key { .. } if symbol.is_blank() => {}
            Self::Key { key, .. } if is_name_letter(letter) || letter == '*' => key.push(letter),
            Self::Key { name, key } if letter == '=' && !key.is_empty() && open(name, sink) => {
                let before = if name.is_some() { '{' } else { ',' };
                sink.arguments(format!("{before}\"{key}\":").chars());
                *self = Self::Value(Literal::default());
                return sink.discard();
            }
            Self::Key { name, key } if letter == ')' && key.is_empty() && open(name, sink) => {
                sink.arguments(if name.is_some() { "{}" } else { "}" }.chars());
                *self = Self::List { has_call: true };
                return sink.complete_call();
            }
            Self::Key { name: name @ Some(_), key }
                if letter == '{' && key == "**" && open(name, sink) =>
            {
                *self = Self::Spread(Arguments::default());
                return self.push(symbol, sink);
            }
            Self::Value(value) if value.may_end() && ",)".contains(letter) => {
                sink.arguments(value.finish().chars());
                *self = Self::Key { name: None, key: String::new() };
                if letter == ')' {
                    self.push(symbol, sink);
                }
                return;
            }
            Self::Value(value) if value.in_string() || !symbol.is_marker() => {
                return symbol.spelling().for_each(|it| sink.arguments(value.push(it).chars()));
            }
            Self::Spread(arguments) => {
                return match arguments.push(symbol, sink) {
                    Progress::More => {}
                    Progress::Done => *self = Self::List { has_call: true },
                    Progress::Broken => self.give_up(symbol, sink),
                };
            }
            _ => return self.give_up(symbol, sink),
        }
        sink.hold(symbol);
    }

    fn is_in_text(&self) -> bool {
        matches!(self, Self::Text)
    }

    fn finish(&mut self, _: bool, sink: &mut Sink) {
        match self {
            Self::Value(value) => sink.arguments(value.finish().chars()),
            Self::List { has_call: true } => sink.discard(),
            _ => {}
        }
    }
}

impl Lfm2 {
    fn give_up(&mut self, symbol: Symbol, sink: &mut Sink) {
        self.finish(false, sink);
        *self = Self::Text;
        sink.release();
        self.push(symbol, sink);
    }
}

/// Opens the call, and also succeeds if the call is already open.
fn open(name: &Option<String>, sink: &mut Sink) -> bool {
    name.as_ref().is_none_or(|name| sink.open_call(name))
}

/// Formats past calls, for a template that cannot write them.
pub fn write(calls: &[ToolCall]) -> String {
    let write = |ToolCall { name, arguments, .. }: &ToolCall| {
        let Ok(object) = serde_json::from_str::<Map<String, Value>>(arguments) else {
            return format!("{name}({arguments})");
        };
        let pairs: Vec<_> = object.iter().map(|(key, value)| format!("{key}={value}")).collect();
        format!("{name}({})", pairs.join(", "))
    };
    format!("{OPEN}[{}]{CLOSE}", calls.iter().map(write).collect::<Vec<_>>().join(", "))
}
