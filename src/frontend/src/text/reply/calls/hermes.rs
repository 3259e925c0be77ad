//! `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`, and the syntaxes that put a list
//! of such objects between other markers. The parser reads an object or a list after any opener.

use std::mem::take;

use super::json::{Arguments, Call, Progress};
use super::{CallParser, Sink, Symbol, is_name_letter};
use crate::request::ToolCall;

pub const OPEN: &str = "<tool_call>";
pub const CLOSE: &str = "</tool_call>";

/// How a family wraps its JSON calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Form {
    pub open: &'static str,
    /// The text between the markers and the calls.
    pub before: &'static str,
    pub after: &'static str,
    pub close: Option<&'static str>,
    pub name_key: &'static str,
    pub arguments_key: &'static str,
    pub id_key: Option<&'static str>,
}

pub const HERMES: Form =
    Form { open: OPEN, before: "\n", after: "\n", close: Some(CLOSE), ..GRANITE };
pub const GRANITE: Form = Form {
    open: "<|tool_call|>",
    before: "[",
    after: "]",
    close: None,
    name_key: "name",
    arguments_key: "arguments",
    id_key: None,
};
pub const PHI: Form = Form { open: "functools[", before: "", ..GRANITE };
pub const PHI_TOKENS: Form = Form { close: Some("<|/tool_call|>"), ..GRANITE };
pub const NEMOTRON: Form = Form { open: "<TOOLCALL>", close: Some("</TOOLCALL>"), ..GRANITE };
pub const COMMAND_R: Form = Form {
    open: "<|START_ACTION|>",
    close: Some("<|END_ACTION|>"),
    name_key: "tool_name",
    arguments_key: "parameters",
    id_key: Some("tool_call_id"),
    ..GRANITE
};
pub const COMMAND_R_PLUS: Form = Form {
    open: "Action:",
    before: "\n```json\n[",
    after: "]```",
    close: None,
    id_key: None,
    ..COMMAND_R
};

/// Command R7B writes its answer between these.
pub const RESPONSE_TAGS: [&str; 2] = ["<|START_RESPONSE|>", "<|END_RESPONSE|>"];

impl Form {
    pub fn is_list(&self) -> bool {
        self.after.starts_with(']')
    }

    pub fn write(&self, calls: &[ToolCall]) -> String {
        let Self { open, before, after, close, name_key, arguments_key, .. } = self;
        let wrap = |json: String| format!("{open}{before}{json}{after}{}", close.unwrap_or(""));
        let objects = calls.iter().map(|ToolCall { name, arguments, .. }| {
            format!(r#"{{"{name_key}": "{name}", "{arguments_key}": {arguments}}}"#)
        });
        if self.is_list() {
            wrap(Vec::from_iter(objects).join(", "))
        } else {
            Vec::from_iter(objects.map(wrap)).join("\n")
        }
    }
}

pub(super) struct Hermes {
    forms: &'static [Form],
    state: State,
    /// Whether there has been a call since the opener.
    has_call: bool,
}

enum State {
    Text,
    /// Outside the objects. `language` is what may still follow a code fence.
    Between {
        language: &'static str,
    },
    Call(Call),
    /// GLM-4 writes a name and then the bare arguments.
    Name(String),
    AfterName(String),
    Arguments(Arguments),
}

const BETWEEN: State = State::Between { language: "" };

impl Hermes {
    pub fn new(forms: &'static [Form]) -> Self {
        Self { forms, state: State::Text, has_call: false }
    }

    fn leave(&mut self, sink: &mut Sink) {
        if self.has_call && matches!(self.state, State::Between { .. }) {
            sink.discard();
        }
        sink.release();
        (self.state, self.has_call) = (State::Text, false);
    }
}

impl CallParser for Hermes {
    fn push(&mut self, symbol: Symbol, sink: &mut Sink) {
        let letter = symbol.char_or_nul();
        let closes = self.forms.iter().filter_map(|form| form.close).any(|it| symbol.is(it));
        let punctuation = if self.has_call { ",;]}" } else { "[" };
        match &mut self.state {
            State::Text if self.forms.iter().any(|it| symbol.is(it.open)) => self.state = BETWEEN,
            State::Text => return sink.text(symbol),
            State::Between { .. } if closes && self.has_call => return self.leave(sink),
            State::Between { .. } if letter == '{' => {
                self.state = State::Call(Call::default());
                return self.push(symbol, sink);
            }
            State::Between { language } if letter == '`' => {
                *language = if self.has_call { "" } else { "json" };
            }
            State::Between { language } if language.starts_with(letter) => {
                *language = &language[1..];
            }
            State::Between { .. } if symbol.is_blank() || punctuation.contains(letter) => {}
            State::Between { .. } if !self.has_call && is_name_letter(letter) => {
                self.state = State::Name(letter.into());
            }
            State::Name(name) if is_name_letter(letter) => name.push(letter),
            State::Name(name) | State::AfterName(name)
                if symbol.is_blank() && sink.tool(name).is_some() =>
            {
                self.state = State::AfterName(take(name));
            }
            State::Name(name) | State::AfterName(name) if letter == '{' && sink.open_call(name) => {
                self.state = State::Arguments(Arguments::default());
                return self.push(symbol, sink);
            }
            State::Call(call) => {
                let (progress, is_open) = (call.push(symbol, sink), call.is_open());
                return self.follow(progress, is_open, symbol, sink);
            }
            State::Arguments(arguments) => {
                let progress = arguments.push(symbol, sink);
                return self.follow(progress, true, symbol, sink);
            }
            _ => return self.follow(Progress::Broken, false, symbol, sink),
        }
        sink.hold(symbol);
    }

    fn is_in_text(&self) -> bool {
        matches!(self.state, State::Text)
    }

    fn finish(&mut self, _: bool, sink: &mut Sink) {
        self.leave(sink);
    }
}

impl Hermes {
    fn follow(&mut self, progress: Progress, is_open: bool, symbol: Symbol, sink: &mut Sink) {
        match progress {
            Progress::More => return,
            Progress::Broken if !is_open => self.leave(sink),
            _ => {
                sink.release();
                (self.state, self.has_call) = (BETWEEN, true);
            }
        }
        if progress == Progress::Broken {
            self.push(symbol, sink);
        }
    }
}
