//! `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`

use super::json::{Call, Progress};
use super::{CallParser, Sink, Symbol};
use crate::request::ToolCall;

pub const OPEN: &str = "<tool_call>";
pub const CLOSE: &str = "</tool_call>";

pub(super) enum Hermes {
    Text,
    Call(Call),
    AfterCall,
}

impl CallParser for Hermes {
    fn push(&mut self, symbol: Symbol, sink: &mut Sink) {
        match self {
            Self::Text | Self::AfterCall if symbol.is(OPEN) => {
                sink.hold(symbol);
                *self = Self::Call(Call::default());
            }
            Self::Text => sink.text(symbol),
            Self::Call(call) => match call.push(symbol, sink) {
                Progress::More => {}
                Progress::Done => *self = Self::AfterCall,
                Progress::Broken => {
                    *self = if call.is_open() { Self::AfterCall } else { Self::Text };
                    sink.release();
                    self.push(symbol, sink);
                }
            },
            Self::AfterCall if symbol.is_blank() => {}
            Self::AfterCall => {
                *self = Self::Text;
                if !symbol.is(CLOSE) {
                    sink.text(symbol);
                }
            }
        }
    }
}

/// Formats past calls, for a template that cannot write them.
pub fn write(calls: &[ToolCall]) -> String {
    let write = |ToolCall { name, arguments, .. }: &ToolCall| {
        format!("{OPEN}\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n{CLOSE}")
    };
    calls.iter().map(write).collect::<Vec<_>>().join("\n")
}
