//! Where the parsers put what they have read.

use std::mem::take;
use std::sync::Arc;

use rand::distr::{Alphanumeric, SampleString};

use super::calls::CALL_ID_LENGTH;
use super::{ReplyShape, Symbol};
use crate::request::{CallDelta, Output, Tool, ToolCall};

pub struct Sink {
    shape: Arc<ReplyShape>,
    output: Output,
    /// What looks like the start of a call. It becomes text unless a call opens.
    held: String,
    /// Whitespace at the end of the text, which is dropped beside a call.
    text_blanks: String,
    /// Whitespace at the end of the reasoning, once that has begun.
    reasoning_blanks: Option<String>,
    is_after_call: bool,
    opened_calls: usize,
    has_complete_call: bool,
}

impl Sink {
    pub fn new(shape: Arc<ReplyShape>) -> Self {
        Self {
            shape,
            output: Output::default(),
            held: String::new(),
            text_blanks: String::new(),
            reasoning_blanks: None,
            is_after_call: false,
            opened_calls: 0,
            has_complete_call: false,
        }
    }

    /// Trims both ends.
    pub fn reasoning(&mut self, symbol: Symbol) {
        for letter in symbol.chars() {
            if !letter.is_ascii_whitespace() {
                self.output.reasoning.extend(self.reasoning_blanks.replace(String::new()));
                self.output.reasoning.push(letter);
            } else if let Some(blanks) = &mut self.reasoning_blanks {
                blanks.push(letter);
            }
        }
    }

    pub fn text(&mut self, symbol: Symbol) {
        for letter in symbol.chars() {
            if letter.is_ascii_whitespace() && !self.shape.tools.is_empty() {
                self.text_blanks.push(letter);
            } else {
                self.output.text.extend(self.text_blanks.drain(..).chain([letter]));
                self.is_after_call = false;
            }
        }
    }

    pub fn hold(&mut self, symbol: Symbol) {
        self.held.extend(symbol.chars());
    }

    /// What was held was no call after all.
    pub fn release(&mut self) {
        take(&mut self.held).chars().for_each(|letter| self.text(Symbol::Char(letter)));
    }

    /// What was held was only a call's punctuation.
    pub fn discard(&mut self) {
        self.held.clear();
    }

    pub fn tool(&self, name: &str) -> Option<&Tool> {
        self.shape.tools.iter().find(|tool| tool.name == name)
    }

    /// Fails if the reply may not make this call.
    #[must_use]
    pub fn open_call(&mut self, name: &str) -> bool {
        if self.tool(name).is_none() || self.shape.single_call && self.opened_calls > 0 {
            return false;
        }
        let id = Alphanumeric.sample_string(&mut rand::rng(), CALL_ID_LENGTH);
        let call = ToolCall { id, name: name.to_owned(), arguments: String::new() };
        self.output.calls.push(CallDelta { index: self.opened_calls, call });
        self.opened_calls += 1;
        self.discard();
        self.text_blanks.clear();
        self.is_after_call = true;
        true
    }

    /// More JSON text for the open call.
    pub fn arguments(&mut self, json: impl IntoIterator<Item = char>) {
        let mut json = json.into_iter().peekable();
        if self.output.calls.is_empty() && json.peek().is_some() {
            let index = self.opened_calls - 1;
            self.output.calls.push(CallDelta { index, call: ToolCall::default() });
        }
        if let Some(delta) = self.output.calls.last_mut() {
            delta.call.arguments.extend(json);
        }
    }

    pub fn complete_call(&mut self) {
        self.discard();
        self.has_complete_call = true;
    }

    pub fn has_complete_call(&self) -> bool {
        self.has_complete_call
    }

    pub fn finish(&mut self) {
        self.release();
        if !self.is_after_call {
            self.output.text += &take(&mut self.text_blanks);
        }
    }

    pub fn take(&mut self) -> Output {
        take(&mut self.output)
    }
}
