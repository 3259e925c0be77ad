//! `{"name": "f", "parameters": {"x": 1}}` as the whole reply, perhaps after `<|python_tag|>`.

use super::json::{Call, Progress};
use super::{CallParser, Sink, Symbol};

pub const PYTHON_TAG: &str = "<|python_tag|>";

pub(super) enum Llama3 {
    Start,
    Call(Call),
    AfterCall,
    Text,
}

impl CallParser for Llama3 {
    fn push(&mut self, symbol: Symbol, sink: &mut Sink) {
        match self {
            Self::Text => sink.text(symbol),
            Self::AfterCall if matches!(symbol, Symbol::Char(';' | ',')) => {}
            Self::Start | Self::AfterCall if symbol.is_blank() || symbol.is(PYTHON_TAG) => {
                sink.hold(symbol);
            }
            Self::Start | Self::AfterCall => {
                *self = Self::Call(Call::default());
                self.push(symbol, sink);
            }
            Self::Call(call) => match call.push(symbol, sink) {
                Progress::More => {}
                Progress::Done => *self = Self::AfterCall,
                Progress::Broken => {
                    *self = Self::Text;
                    sink.release();
                    sink.text(symbol);
                }
            },
        }
    }
}
