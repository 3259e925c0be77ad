//! `<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}<|call|>`
//!
//! A reply is a series of messages. Each header names a channel, and for a call a recipient, which
//! may also come before the channel. The `analysis` channel is the reasoning.

use super::json::{Arguments, Progress};
use super::{CallParser, Sink, Symbol};
use crate::text::reply::Stage;

pub const START: &str = "<|start|>";
pub const CHANNEL: &str = "<|channel|>";
pub const CONSTRAIN: &str = "<|constrain|>";
pub const MESSAGE: &str = "<|message|>";
pub const END: &str = "<|end|>";
pub const CALL: &str = "<|call|>";
pub const RETURN: &str = "<|return|>";
pub const MARKERS: &[&str] = &[START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN];

pub(super) enum Harmony {
    /// The message header so far, with its markers written as spaces.
    Header(String),
    Reasoning,
    Text,
    BeforeArguments(String),
    Arguments(Arguments),
}

impl Harmony {
    pub fn new(stage: Stage) -> Self {
        match stage {
            Stage::Undecided => Self::Header(String::new()),
            Stage::Reasoning => Self::Reasoning,
            Stage::Answering => Self::Text,
        }
    }

    fn after(header: &str, sink: &mut Sink) -> Self {
        let mut words = header.split_whitespace();
        if let Some(recipient) = words.clone().find_map(|word| word.strip_prefix("to=")) {
            format!("to={recipient} ").chars().for_each(|letter| sink.hold(Symbol::Char(letter)));
            Self::BeforeArguments(recipient.strip_prefix("functions.").unwrap_or(recipient).into())
        } else if words.any(|word| word == "analysis") {
            Self::Reasoning
        } else {
            Self::Text
        }
    }
}

impl CallParser for Harmony {
    fn push(&mut self, symbol: Symbol, sink: &mut Sink) {
        match (&mut *self, symbol) {
            (Self::Header(header), Symbol::Char(letter)) => header.push(letter),
            (Self::Header(header), _) if symbol.is(MESSAGE) => *self = Self::after(header, sink),
            (Self::Header(header), _) if symbol.is(CHANNEL) || symbol.is(CONSTRAIN) => {
                header.push(' ');
            }
            (_, Symbol::Marker(_)) => {
                self.finish(false, sink);
                sink.release();
                *self = Self::Header(String::new());
            }
            (Self::Reasoning, _) => sink.reasoning(symbol),
            (Self::Text, _) => sink.text(symbol),
            (Self::BeforeArguments(_), _) if symbol.is_blank() => sink.hold(symbol),
            (Self::BeforeArguments(name), _) => {
                let is_call = symbol == Symbol::Char('{') && sink.open_call(name);
                *self = if is_call { Self::Arguments(Arguments::default()) } else { Self::Text };
                sink.release();
                self.push(symbol, sink);
            }
            (Self::Arguments(arguments), _) => {
                if arguments.push(symbol, sink) != Progress::More {
                    *self = Self::Text;
                }
            }
        }
    }

    fn is_reasoning(&self) -> bool {
        matches!(self, Self::Reasoning)
    }

    /// A header that was cut short is dropped, but words that were never one are text.
    fn finish(&mut self, _: bool, sink: &mut Sink) {
        const FIRST_WORDS: [&str; 5] = ["assistant", "analysis", "commentary", "final", "to="];
        let Self::Header(header) = self else { return };
        let words = header.trim_start();
        if !FIRST_WORDS.iter().any(|first| words.starts_with(first) || first.starts_with(words)) {
            header.drain(..).for_each(|letter| sink.text(Symbol::Char(letter)));
        }
    }
}
