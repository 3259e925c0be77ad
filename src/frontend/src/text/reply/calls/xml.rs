//! Calls with a tag for each parameter, and strings that are not quoted:
//!
//! - Qwen: `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`, with a line
//!   for each tag and value.
//! - GLM: `<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`.
//! - DeepSeek-V3.2's DSML, which is like Qwen's but says whether a value is a string.
//!
//! A JSON object may stand in for the parameters: a grammar writes that where it cannot check them
//! one by one.

use std::collections::HashSet;
use std::mem::take;

use super::hermes::{CLOSE, OPEN};
use super::json::{Arguments, Call, Progress, escaped};
use super::xml_value::XmlValue;
use super::{CallParser, Sink, Symbol, is_name_letter};
use crate::text::schema_types::{Types, may_have_property, types_of_property};

pub const END_KEY: &str = "</arg_key>";
pub const VALUE: &str = "<arg_value>";
/// One token, in the middle of each of DSML's tags.
pub const DSML_TOKEN: &str = "｜DSML｜";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Qwen,
    /// GLM-4.7 leaves out the line breaks that earlier versions write between the tags.
    Glm,
    Dsml,
}

#[derive(Clone, Copy)]
pub struct Tags {
    pub open: &'static str,
    pub close: &'static str,
    pub function: &'static str,
    pub end_function: &'static str,
    pub parameter: &'static str,
    pub end_parameter: &'static str,
}

impl Form {
    pub fn tags(self) -> Tags {
        match self {
            Self::Qwen => Tags {
                open: OPEN,
                close: CLOSE,
                function: "<function=",
                end_function: "</function>",
                parameter: "<parameter=",
                end_parameter: "</parameter>",
            },
            Self::Glm => Tags {
                open: OPEN,
                close: CLOSE,
                function: OPEN,
                end_function: CLOSE,
                parameter: "<arg_key>",
                end_parameter: "</arg_value>",
            },
            Self::Dsml => Tags {
                open: "<｜DSML｜function_calls>",
                close: "</｜DSML｜function_calls>",
                function: "<｜DSML｜invoke name=\"",
                end_function: "</｜DSML｜invoke>",
                parameter: "<｜DSML｜parameter name=\"",
                end_parameter: "</｜DSML｜parameter>",
            },
        }
    }

    pub fn markers(self) -> Vec<&'static str> {
        let Tags { open, close, function, end_function, parameter, end_parameter } = self.tags();
        let others: &[_] = match self {
            Self::Qwen => &[function, end_function],
            Self::Glm => &[END_KEY, VALUE],
            Self::Dsml => &[function, end_function, DSML_TOKEN],
        };
        [&[open, close, parameter, end_parameter], others].concat()
    }

    pub(super) fn ends_key(self, symbol: Symbol) -> bool {
        match self {
            Self::Glm => symbol.is(END_KEY) || symbol.is(VALUE),
            Self::Qwen | Self::Dsml => symbol == Symbol::Char('>'),
        }
    }
}

/// Splits what a parameter's tag holds into the key and, in DSML, whether the value is a string.
fn read_key(text: &str) -> (&str, Option<bool>) {
    match text.split_once("\" string=\"") {
        Some((key, flag)) => (key, Some(flag.starts_with("true"))),
        None => (text.trim().trim_matches('"'), None),
    }
}

pub(super) struct Xml {
    form: Form,
    /// A grammar has written the calls, so no tag is missing.
    is_constrained: bool,
    state: State,
    name: String,
    /// The keys that the open call has had.
    keys: HashSet<String>,
}

enum State {
    Text,
    Opened,
    Name,
    AfterName,
    Body,
    Key(String),
    BeforeValue(XmlValue),
    Value(XmlValue),
    Json(Arguments),
    /// These models sometimes fall back on the Hermes syntax.
    Hermes(Call),
    AfterCall,
}

impl Xml {
    pub fn new(form: Form, is_constrained: bool) -> Self {
        Self { form, is_constrained, state: State::Text, name: String::new(), keys: HashSet::new() }
    }

    fn open_value(&mut self, tag: &str, sink: &mut Sink) -> XmlValue {
        let (key, is_string) = read_key(tag);
        let schema = sink.tool(&self.name).and_then(|tool| tool.parameters.as_ref());
        let types = match (is_string, schema) {
            (Some(true), _) => Types::string(),
            (_, Some(schema)) => types_of_property(schema, key),
            (_, None) => Types::default(),
        };
        let before = if self.keys.is_empty() { '{' } else { ',' };
        self.keys.insert(key.into());
        sink.discard();
        sink.arguments(format!("{before}\"{}\":", escaped(key.chars())).chars());
        XmlValue::open(self.form, self.is_constrained, types, sink)
    }

    /// `tags` were held back with the value, and turned out to follow it.
    fn after_value(&mut self, tags: Vec<Symbol>, sink: &mut Sink) {
        self.state = State::Body;
        tags.into_iter().for_each(|symbol| self.push(symbol, sink));
    }

    fn close_call(&mut self, sink: &mut Sink) {
        sink.arguments(if self.keys.is_empty() { "{}" } else { "}" }.chars());
        sink.complete_call();
        self.state = State::AfterCall;
    }

    fn follow(&mut self, progress: Progress, symbol: Symbol, sink: &mut Sink) {
        let is_call = !matches!(&self.state, State::Hermes(call) if !call.is_open());
        if progress != Progress::More {
            self.state =
                if is_call || progress == Progress::Done { State::AfterCall } else { State::Text };
            sink.release();
        }
        if progress == Progress::Broken {
            self.push(symbol, sink);
        }
    }
}

impl CallParser for Xml {
    fn push(&mut self, symbol: Symbol, sink: &mut Sink) {
        let (letter, form, tags) = (symbol.char_or_nul(), self.form, self.form.tags());
        let closes = symbol.is(tags.end_function) || symbol.is(tags.close);
        let starts_body = closes || symbol.is(tags.parameter) || letter == '{';
        match &mut self.state {
            State::Text | State::Opened | State::AfterCall if symbol.is(tags.function) => {
                self.state = State::Name;
                self.name.clear();
                self.keys.clear();
            }
            State::Text if symbol.is(tags.open) => self.state = State::Opened,
            State::Text => return sink.text(symbol),
            State::Opened | State::AfterName if symbol.is_blank() => {}
            State::Name if symbol.is_blank() && self.name.is_empty() => {}
            state @ (State::Opened | State::Name)
                if letter == '{' && (matches!(state, State::Opened) || self.name.is_empty()) =>
            {
                self.state = State::Hermes(Call::default());
                return self.push(symbol, sink);
            }
            State::Name if is_name_letter(letter) => self.name.push(letter),
            State::Name if letter == '"' => {}
            State::Name
                if (letter == '>' || symbol.is_blank()) && sink.tool(&self.name).is_some() =>
            {
                self.state = State::AfterName;
            }
            State::Name | State::AfterName if starts_body && sink.open_call(&self.name) => {
                self.state = State::Body;
                return self.push(symbol, sink);
            }
            State::Body | State::AfterCall | State::BeforeValue(_) if symbol.is_blank() => return,
            State::Body if symbol.is(tags.end_parameter) => return,
            State::Body if symbol.is(tags.parameter) => self.state = State::Key(String::new()),
            State::Body if closes || symbol.is(tags.open) || symbol.is(tags.function) => {
                self.close_call(sink);
                return self.push(symbol, sink);
            }
            State::Body if letter == '{' && self.keys.is_empty() => {
                self.state = State::Json(Arguments::default());
                return self.push(symbol, sink);
            }
            State::Key(key) if form.ends_key(symbol) => {
                let key = take(key);
                let value = self.open_value(&key, sink);
                let state = if symbol.is(END_KEY) { State::BeforeValue } else { State::Value };
                return self.state = state(value);
            }
            State::Key(key) if !symbol.is_marker() => key.push(letter),
            State::BeforeValue(value) => {
                self.state = State::Value(value.clone());
                if !symbol.is(VALUE) {
                    self.push(symbol, sink);
                }
                return;
            }
            State::Value(value) => {
                let is_next_key = |tag: &str, sink: &Sink| {
                    let (key, _) = read_key(tag);
                    let schema = sink.tool(&self.name).and_then(|tool| tool.parameters.as_ref());
                    !self.keys.contains(key) && schema.is_some_and(|it| may_have_property(it, key))
                };
                if let Some(tags) = value.push(symbol, is_next_key, sink) {
                    self.after_value(tags, sink);
                }
                return;
            }
            State::Json(arguments) => {
                let progress = arguments.push(symbol, sink);
                return self.follow(progress, symbol, sink);
            }
            State::Hermes(call) => {
                let progress = call.push(symbol, sink);
                return self.follow(progress, symbol, sink);
            }
            State::AfterCall if symbol.is(tags.close) => return self.state = State::Text,
            State::AfterCall if closes => return,
            _ => {
                self.state = State::Text;
                sink.release();
                return self.push(symbol, sink);
            }
        }
        sink.hold(symbol);
    }

    fn is_in_text(&self) -> bool {
        matches!(self.state, State::Text)
    }

    /// A model that ends its turn inside a call has only left out the closing tags.
    fn finish(&mut self, is_cut: bool, sink: &mut Sink) {
        if let State::Value(value) = &mut self.state
            && let Some(tags) = value.finish(is_cut, sink)
        {
            self.after_value(tags, sink);
        }
        if !is_cut && matches!(self.state, State::Body) {
            self.close_call(sink);
        }
    }
}
