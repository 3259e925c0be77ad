//! `<｜tool▁call▁begin｜>f<｜tool▁sep｜>{"x": 1}<｜tool▁call▁end｜>` for each call, between markers for
//! the whole list. The parser reads both forms.

use std::mem::take;

use super::json::Arguments;
use super::{CallParser, Sink, Symbol, follow_arguments, is_name_letter};
use crate::request::ToolCall;

pub const OPEN: &str = "<｜tool▁calls▁begin｜>";
pub const CLOSE: &str = "<｜tool▁calls▁end｜>";
pub const CALL: &str = "<｜tool▁call▁begin｜>";
pub const END_CALL: &str = "<｜tool▁call▁end｜>";
pub const SEPARATOR: &str = "<｜tool▁sep｜>";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// V3 and R1 write `function` before the separator, and then the name and fenced JSON.
    Fenced,
    Bare,
}

impl Form {
    pub fn of(template: &str) -> Self {
        if template.contains("```json") { Self::Fenced } else { Self::Bare }
    }

    /// The text before the separator, the text after it, and the text after the arguments.
    pub fn parts(self, name: &str) -> [String; 3] {
        match self {
            Self::Fenced => ["function".into(), format!("{name}\n```json\n"), "\n```".into()],
            Self::Bare => [name.into(), String::new(), String::new()],
        }
    }

    pub fn between_calls(self) -> &'static str {
        if self == Self::Fenced { "\n" } else { "" }
    }

    pub fn write(self, calls: &[ToolCall]) -> String {
        let write = |ToolCall { name, arguments, .. }: &ToolCall| {
            let [head, before, after] = self.parts(name);
            format!("{CALL}{head}{SEPARATOR}{before}{arguments}{after}{END_CALL}")
        };
        let calls = Vec::from_iter(calls.iter().map(write)).join(self.between_calls());
        format!("{OPEN}{calls}{CLOSE}")
    }
}

pub(super) enum DeepSeek {
    Text,
    Opened,
    Name(String),
    /// A name that follows the separator replaces the word before it.
    Separated(String),
    AfterName(String),
    Arguments(Arguments),
    AfterCall,
}

impl CallParser for DeepSeek {
    fn push(&mut self, symbol: Symbol, sink: &mut Sink) {
        let letter = symbol.char_or_nul();
        match self {
            Self::Text if symbol.is(OPEN) => *self = Self::Opened,
            Self::Text | Self::Opened | Self::AfterCall if symbol.is(CALL) => {
                *self = Self::Name(String::new());
            }
            Self::Text => return sink.text(symbol),
            Self::Opened if symbol.is_blank() => {}
            Self::Opened | Self::Separated(_) if is_name_letter(letter) => {
                *self = Self::Name(letter.into());
            }
            Self::Name(name) if is_name_letter(letter) => name.push(letter),
            Self::Name(name) | Self::AfterName(name) if symbol.is(SEPARATOR) => {
                *self = Self::Separated(take(name));
            }
            Self::Name(name) if name.is_empty() && symbol.is_blank() => {}
            Self::Name(name) | Self::Separated(name) | Self::AfterName(name)
                if symbol.is_blank() || "`json".contains(letter) =>
            {
                *self = Self::AfterName(take(name));
            }
            Self::Name(name) | Self::Separated(name) | Self::AfterName(name)
                if letter == '{' && sink.open_call(name) =>
            {
                *self = Self::Arguments(Arguments::default());
                return self.push(symbol, sink);
            }
            Self::Arguments(arguments) => {
                let progress = arguments.push(symbol, sink);
                return follow_arguments(self, Self::AfterCall, progress, symbol, sink);
            }
            Self::AfterCall if symbol.is_blank() || letter == '`' || symbol.is(END_CALL) => return,
            Self::AfterCall if symbol.is(CLOSE) => return *self = Self::Text,
            _ => {
                *self = Self::Text;
                sink.release();
                return self.push(symbol, sink);
            }
        }
        sink.hold(symbol);
    }
}
