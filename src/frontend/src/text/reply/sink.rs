//! Where the parsers put what they have read.

use std::mem::take;
use std::sync::Arc;

use rand::distr::{Alphanumeric, SampleString};

use super::calls::CALL_ID_LENGTH;
use super::{ReplyShape, Symbol};
use crate::request::{CallDelta, Output, Tool, ToolCall};
use crate::text::StopMatcher;

pub struct Sink {
    shape: Arc<ReplyShape>,
    output: Output,
    /// Text of the answer that `stops` has not seen yet.
    answer: String,
    stops: Option<StopMatcher>,
    /// What looks like the start of a call. It becomes text unless a call opens.
    held: String,
    /// Whitespace at the end of the text, which is dropped beside a call.
    text_blanks: String,
    /// Whitespace at the end of the reasoning, or `None` before the reasoning begins.
    reasoning_blanks: Option<String>,
    is_after_call: bool,
    opened_calls: usize,
    complete_calls: usize,
    /// All of the open call's, until it is complete.
    arguments: String,
}

impl Sink {
    pub fn new(shape: Arc<ReplyShape>) -> Self {
        Self {
            shape,
            output: Output::default(),
            answer: String::new(),
            stops: None,
            held: String::new(),
            text_blanks: String::new(),
            reasoning_blanks: None,
            is_after_call: false,
            opened_calls: 0,
            complete_calls: 0,
            arguments: String::new(),
        }
    }

    pub fn stop_at(&mut self, stops: StopMatcher) {
        self.stops = Some(stops);
    }

    /// See [`StopMatcher::stand_in`].
    pub fn stand_in(&mut self, token: &str) -> Option<char> {
        self.stops.as_mut()?.stand_in(token)
    }

    pub fn push_stand_in(&mut self, stand_in: char) {
        self.answer.extend(self.text_blanks.drain(..).chain([stand_in]));
    }

    pub fn stop_string(&self) -> Option<&str> {
        self.stops.as_ref()?.matched()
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
                self.answer.extend(self.text_blanks.drain(..).chain([letter]));
                self.is_after_call = false;
            }
        }
    }

    pub fn hold(&mut self, symbol: Symbol) {
        self.held.extend(symbol.chars());
    }

    /// Emits the held text, which turned out not to be a call.
    pub fn release(&mut self) {
        take(&mut self.held).chars().for_each(|letter| self.text(Symbol::Char(letter)));
    }

    /// Drops the held text, which was only a call's punctuation.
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
        self.end_answer();
        if self.stop_string().is_some() {
            return false;
        }
        self.arguments.clear();
        let id = Alphanumeric.sample_string(&mut rand::rng(), CALL_ID_LENGTH);
        let call = ToolCall { id, name: name.to_owned(), arguments: String::new() };
        self.output.calls.push(CallDelta { index: self.opened_calls, call });
        self.opened_calls += 1;
        self.discard();
        self.text_blanks.clear();
        self.is_after_call = true;
        true
    }

    /// Appends JSON text to the open call's arguments.
    pub fn arguments(&mut self, json: impl IntoIterator<Item = char>) {
        let json = String::from_iter(json);
        if self.output.calls.is_empty() && !json.is_empty() {
            let index = self.opened_calls - 1;
            self.output.calls.push(CallDelta { index, call: ToolCall::default() });
        }
        if let Some(delta) = self.output.calls.last_mut() {
            delta.call.arguments += &json;
        }
        self.arguments += &json;
    }

    /// The call counts only if its arguments parse, and only once.
    pub fn complete_call(&mut self) {
        self.discard();
        let arguments = ToolCall::parse_arguments(&take(&mut self.arguments));
        self.complete_calls += usize::from(arguments.is_some());
    }

    /// Whether there is more than whitespace in the answer that has not been taken.
    pub fn has_text(&self) -> bool {
        !self.answer.is_empty() || !self.output.text.is_empty()
    }

    pub fn untaken_calls(&self) -> &[CallDelta] {
        &self.output.calls
    }

    pub fn has_calls(&self) -> bool {
        self.opened_calls > 0
    }

    /// Whether there has been a call, and no arguments are being read.
    pub fn is_between_calls(&self) -> bool {
        self.has_calls() && self.arguments.is_empty()
    }

    pub fn has_complete_calls(&self) -> bool {
        self.has_calls() && self.complete_calls == self.opened_calls
    }

    pub fn finish(&mut self) {
        self.release();
        if !self.is_after_call {
            self.answer += &take(&mut self.text_blanks);
        }
        self.end_answer();
    }

    pub fn take(&mut self) -> Output {
        self.match_stops();
        take(&mut self.output)
    }

    fn match_stops(&mut self) {
        let answer = take(&mut self.answer);
        self.output.text += &match &mut self.stops {
            Some(stops) => stops.push(&answer),
            None => answer,
        };
    }

    /// No stop string reaches across a call or past the end.
    fn end_answer(&mut self) {
        self.match_stops();
        self.output.text.extend(self.stops.as_mut().map(StopMatcher::finish));
    }
}
