//! Calls and arguments that are written as JSON.

use serde_json::{Map, Value};

use super::python::Literal;
use super::{Sink, Symbol};

/// An object that starts with any other key is not a call.
const CALL_KEYS: [&str; 8] =
    ["name", "tool_name", "arguments", "parameters", "type", "id", "tool_call_id", "function"];
const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    More,
    Done,
    /// The symbol does not fit, and was not taken.
    Broken,
}

/// Streams an object as the arguments of the open call. It must be given the `{` too.
///
/// Slips that have one meaning are repaired: single quotes, a raw line break in a string, a
/// trailing comma, and Python's `True`, `False` and `None`.
pub(in crate::text::reply) struct Arguments(Literal);

impl Default for Arguments {
    fn default() -> Self {
        Self(Literal::keeping_whitespace())
    }
}

impl Arguments {
    pub(super) fn push(&mut self, symbol: Symbol, sink: &mut Sink) -> Progress {
        if symbol.is_marker() && !self.0.in_string() {
            return Progress::Broken;
        }
        symbol.spelling().for_each(|letter| sink.arguments(self.0.push(letter).chars()));
        if !self.0.may_end() {
            return Progress::More;
        }
        sink.complete_call();
        Progress::Done
    }
}

/// `{"name": ..., "arguments": {...}}`, with its keys in any order.
#[derive(Default)]
pub(in crate::text::reply) struct Call {
    literal: Literal,
    /// The object so far as JSON, buffered until the call opens.
    head: String,
    has_key: bool,
    has_value: bool,
    has_inner_object: bool,
    arguments: Option<Arguments>,
    is_open: bool,
}

impl Call {
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    pub(super) fn push(&mut self, symbol: Symbol, sink: &mut Sink) -> Progress {
        if let Some(arguments) = &mut self.arguments {
            match arguments.push(symbol, sink) {
                Progress::Broken => return Progress::Broken,
                Progress::Done => self.arguments = None,
                Progress::More => {}
            }
            return Progress::More;
        }
        let is_top = self.literal.depth() == 1 && !self.literal.in_string();
        let fits = match symbol {
            _ if self.literal.depth() == 0 => symbol.is_blank() || symbol == Symbol::Char('{'),
            Symbol::Marker(_) => self.literal.in_string(),
            _ if !is_top || symbol.is_blank() => true,
            Symbol::Char('}') => return self.close(sink),
            Symbol::Char('{') if self.open_early(sink) => return self.push(symbol, sink),
            Symbol::Char(':') if !std::mem::replace(&mut self.has_key, true) => {
                let object = self.head_ending_with(":0}");
                CALL_KEYS.iter().any(|&key| object.contains_key(key))
            }
            // Text that is no call should not be held back for long.
            Symbol::Char(',') if !self.is_open && !std::mem::replace(&mut self.has_value, true) => {
                name(&self.head_ending_with("}")).is_none_or(|name| sink.tool(name).is_some())
            }
            Symbol::Char(']' | ')') => false,
            Symbol::Char(letter) => self.has_key || "\"'".contains(letter),
        };
        if !fits {
            return Progress::Broken;
        }
        let json = String::from_iter(symbol.spelling().map(|letter| self.literal.push(letter)));
        if !self.is_open {
            self.head += &json;
        }
        sink.hold(symbol);
        Progress::More
    }

    /// The arguments can stream if they follow the name. Tried once, so that parsing stays linear.
    fn open_early(&mut self, sink: &mut Sink) -> bool {
        if std::mem::replace(&mut self.has_inner_object, true) {
            return false;
        }
        let object = self.head_ending_with("{}}");
        let at_arguments =
            object.keys().next_back().is_some_and(|it| ARGUMENT_KEYS.contains(&&**it));
        self.is_open = at_arguments && name(&object).is_some_and(|name| sink.open_call(name));
        self.arguments = self.is_open.then(Arguments::default);
        self.is_open
    }

    fn close(&mut self, sink: &mut Sink) -> Progress {
        if !self.is_open {
            let last_word = self.literal.finish();
            let mut object = self.head_ending_with(&(last_word + "}"));
            // Models imitate templates that print a past call as OpenAI's API has it.
            if let Some(Value::Object(function)) = object.shift_remove("function") {
                object.extend(function);
            }
            let arguments = match ARGUMENT_KEYS.iter().find_map(|&key| object.get(key)) {
                None | Some(Value::Null) => "{}".to_owned(),
                Some(Value::String(json)) if parse(json).is_some() => json.clone(),
                Some(arguments) if arguments.is_object() => arguments.to_string(),
                Some(_) => return Progress::Broken,
            };
            let is_only_a_call = object.keys().all(|key| CALL_KEYS.contains(&&**key));
            if !(is_only_a_call && name(&object).is_some_and(|name| sink.open_call(name))) {
                return Progress::Broken;
            }
            sink.arguments(arguments.chars());
            self.is_open = true;
        }
        sink.complete_call();
        Progress::Done
    }

    /// Parses `head` followed by `ending`. The result is empty if that is not JSON.
    fn head_ending_with(&self, ending: &str) -> Map<String, Value> {
        parse(&(self.head.clone() + ending)).unwrap_or_default()
    }
}

fn parse(json: &str) -> Option<Map<String, Value>> {
    serde_json::from_str(json).ok()
}

fn name(call: &Map<String, Value>) -> Option<&str> {
    call.get("name").or(call.get("tool_name"))?.as_str()
}

/// `text` as it is written between JSON's quotes.
pub fn escaped(text: impl IntoIterator<Item = char>) -> String {
    let quoted = Value::String(text.into_iter().collect()).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}
