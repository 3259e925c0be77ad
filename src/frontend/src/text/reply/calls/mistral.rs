//! `[TOOL_CALLS]`, then the calls in one of three forms. The parser reads them all.

use std::mem::take;

use super::json::{Arguments, Call, Progress};
use super::{CallParser, Sink, Symbol, is_name_letter};

pub const CALLS: &str = "[TOOL_CALLS]";
pub const CALL_ID: &str = "[CALL_ID]";
pub const ARGUMENTS: &str = "[ARGS]";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// `[{"name": "f", "arguments": {"x": 1}}]`
    List,
    /// `f[CALL_ID]a1b2c3d4e[ARGS]{"x": 1}`
    WithId,
    /// `f[ARGS]{"x": 1}`
    Bare,
}

impl Form {
    pub fn of(template: &str) -> Self {
        match (template.contains(ARGUMENTS), template.contains(CALL_ID)) {
            (false, _) => Self::List,
            (true, true) => Self::WithId,
            (true, false) => Self::Bare,
        }
    }
}

pub(super) enum Mistral {
    Text,
    Name(String),
    /// The model's own id is skipped: it may not be unique.
    AfterName(String),
    Arguments(Arguments),
    List {
        has_call: bool,
    },
    Listed(Call),
}

impl CallParser for Mistral {
    fn push(&mut self, symbol: Symbol, sink: &mut Sink) {
        let letter = symbol.char_or_nul();
        match self {
            Self::Text if symbol.is(CALLS) => *self = Self::Name(String::new()),
            Self::Text => return sink.text(symbol),
            Self::Name(name) if name.is_empty() && symbol.is_blank() => {}
            Self::Name(name) if name.is_empty() && letter == '[' => {
                *self = Self::List { has_call: false };
            }
            Self::Name(name) if is_name_letter(letter) => name.push(letter),
            Self::Name(name) | Self::AfterName(name)
                if symbol.is(CALL_ID) || symbol.is(ARGUMENTS) =>
            {
                *self = Self::AfterName(take(name));
            }
            Self::AfterName(_) if symbol.is_blank() || letter.is_ascii_alphanumeric() => {}
            Self::Name(name) | Self::AfterName(name) if letter == '{' && sink.open_call(name) => {
                *self = Self::Arguments(Arguments::default());
                return self.push(symbol, sink);
            }
            Self::Arguments(arguments) => {
                let progress = arguments.push(symbol, sink);
                return self.follow(progress, Self::Text, symbol, sink);
            }
            Self::List { .. } if symbol.is_blank() || letter == ',' => {}
            Self::List { .. } if letter == '{' => {
                *self = Self::Listed(Call::default());
                return self.push(symbol, sink);
            }
            Self::List { has_call: true } if letter == ']' => {
                *self = Self::Text;
                return sink.discard();
            }
            Self::Listed(call) => {
                let progress = call.push(symbol, sink);
                return self.follow(progress, Self::List { has_call: true }, symbol, sink);
            }
            _ => return self.follow(Progress::Broken, Self::Text, symbol, sink),
        }
        sink.hold(symbol);
    }

    fn is_in_text(&self) -> bool {
        matches!(self, Self::Text)
    }
}

impl Mistral {
    fn follow(&mut self, progress: Progress, when_done: Self, symbol: Symbol, sink: &mut Sink) {
        match progress {
            Progress::More => {}
            Progress::Done => *self = when_done,
            Progress::Broken => {
                *self = Self::Text;
                sink.release();
                self.push(symbol, sink);
            }
        }
    }
}
