//! Calls as Python writes them:
//!
//! - LFM2: `<|tool_call_start|>[f(x=1, y='a'), g(**{"z": 2})]<|tool_call_end|>`
//! - OLMo 3: `<function_calls>f(x=1)</function_calls>`, with a line for each call.

use std::mem::take;

use serde_json::{Map, Value};

use super::json::{Arguments, Progress};
use super::python::Literal;
use super::{CallParser, Sink, Symbol, is_name_letter};
use crate::request::ToolCall;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Form {
    pub open: &'static str,
    pub close: &'static str,
    /// The text before the calls, between them and after them.
    pub punctuation: [&'static str; 3],
}

pub const LFM2: Form =
    Form { open: "<|tool_call_start|>", close: "<|tool_call_end|>", punctuation: ["[", ", ", "]"] };
pub const OLMO: Form =
    Form { open: "<function_calls>", close: "</function_calls>", punctuation: ["", "\n", ""] };

pub(super) struct Pythonic {
    form: Form,
    state: State,
}

enum State {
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

impl CallParser for Pythonic {
    fn push(&mut self, symbol: Symbol, sink: &mut Sink) {
        let letter = symbol.char_or_nul();
        match &mut self.state {
            State::Text if symbol.is(self.form.open) => {
                self.state = State::List { has_call: false }
            }
            State::Text => return sink.text(symbol),
            State::List { .. } if symbol.is_blank() || "[],)".contains(letter) => {}
            State::List { has_call: true } if symbol.is(self.form.close) => {
                self.state = State::Text;
                return sink.discard();
            }
            State::List { .. } if is_name_letter(letter) => self.state = State::Name(letter.into()),
            State::Name(name) if is_name_letter(letter) => name.push(letter),
            State::Name(name) if letter == '(' => {
                self.state = State::Key { name: Some(take(name)), key: String::new() };
            }
            State::Key { .. } if symbol.is_blank() => {}
            State::Key { key, .. } if is_name_letter(letter) || letter == '*' => key.push(letter),
            State::Key { name, key } if letter == '=' && !key.is_empty() && open(name, sink) => {
                let before = if name.is_some() { '{' } else { ',' };
                sink.arguments(format!("{before}\"{key}\":").chars());
                self.state = State::Value(Literal::default());
                return sink.discard();
            }
            State::Key { name, key } if letter == ')' && key.is_empty() && open(name, sink) => {
                sink.arguments(if name.is_some() { "{}" } else { "}" }.chars());
                self.state = State::List { has_call: true };
                return sink.complete_call();
            }
            State::Key { name: name @ Some(_), key }
                if letter == '{' && key == "**" && open(name, sink) =>
            {
                self.state = State::Spread(Arguments::default());
                return self.push(symbol, sink);
            }
            State::Value(value) if value.may_end() && ",)".contains(letter) => {
                sink.arguments(value.finish().chars());
                self.state = State::Key { name: None, key: String::new() };
                if letter == ')' {
                    self.push(symbol, sink);
                }
                return;
            }
            State::Value(value) if value.in_string() || !symbol.is_marker() => {
                return symbol.spelling().for_each(|it| sink.arguments(value.push(it).chars()));
            }
            State::Spread(arguments) => {
                return match arguments.push(symbol, sink) {
                    Progress::More => {}
                    Progress::Done => self.state = State::List { has_call: true },
                    Progress::Broken => self.give_up(symbol, sink),
                };
            }
            _ => return self.give_up(symbol, sink),
        }
        sink.hold(symbol);
    }

    fn is_in_text(&self) -> bool {
        matches!(self.state, State::Text)
    }

    fn finish(&mut self, _: bool, sink: &mut Sink) {
        match &mut self.state {
            State::Value(value) => sink.arguments(value.finish().chars()),
            State::List { has_call: true } => sink.discard(),
            _ => {}
        }
    }
}

impl Pythonic {
    pub fn new(form: Form) -> Self {
        Self { form, state: State::Text }
    }

    fn give_up(&mut self, symbol: Symbol, sink: &mut Sink) {
        self.finish(false, sink);
        self.state = State::Text;
        sink.release();
        self.push(symbol, sink);
    }
}

/// Opens the call, and also succeeds if the call is already open.
fn open(name: &Option<String>, sink: &mut Sink) -> bool {
    name.as_ref().is_none_or(|name| sink.open_call(name))
}

/// Formats past calls, for a template that cannot write them.
pub fn write(form: Form, calls: &[ToolCall]) -> String {
    let write = |ToolCall { name, arguments, .. }: &ToolCall| {
        let Ok(object) = serde_json::from_str::<Map<String, Value>>(arguments) else {
            return format!("{name}({arguments})");
        };
        let pairs: Vec<_> = object.iter().map(|(key, value)| format!("{key}={value}")).collect();
        format!("{name}({})", pairs.join(", "))
    };
    let Form { open, close, punctuation: [before, between, after] } = form;
    format!("{open}{before}{}{after}{close}", Vec::from_iter(calls.iter().map(write)).join(between))
}
