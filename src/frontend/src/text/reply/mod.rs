//! Splits a reply's text into reasoning, answer and tool calls, as it streams.
//!
//! [`Scanner`] finds the markers, [`Thinking`] takes the reasoning, and a parser from [`calls`]
//! takes the calls. Each sees one [`Symbol`] at a time, so how the text was split cannot matter.

pub(super) mod calls;
mod recovery;
mod shape;
mod sink;
mod symbols;
mod thinking;

use std::sync::Arc;

pub use calls::CallSyntax;
use calls::{CallParser, PlainText};
pub use recovery::CallCheck;
use recovery::{CallsInReasoning, MissingOpener};
pub use shape::ReplyShape;
use sink::Sink;
pub use symbols::Marker;
use symbols::{Scanner, Symbol};
use thinking::Thinking;
pub use thinking::{Stage, ThinkingTags};

use super::StopMatcher;
use crate::request::{Output, TokenId};

pub struct ReplyParser {
    shape: Arc<ReplyShape>,
    scanner: Scanner,
    thinking: Thinking,
    calls_in_reasoning: CallsInReasoning,
    missing_opener: MissingOpener,
    calls: Box<dyn CallParser>,
    has_answered: bool,
    sink: Sink,
}

impl ReplyParser {
    /// `check` comes from the reply's grammar, if it has one.
    pub fn new(shape: Arc<ReplyShape>, check: Option<CallCheck>) -> Self {
        Self {
            scanner: Scanner::new(&shape.markers),
            thinking: Thinking::new(shape.thinking_tags, shape.stage),
            calls_in_reasoning: CallsInReasoning::new(shape.clone(), check.clone()),
            missing_opener: MissingOpener::new(shape.clone(), check),
            calls: calls::parser(&shape),
            has_answered: false,
            sink: Sink::new(shape.clone()),
            shape,
        }
    }

    /// What this special token means to the parser, if anything.
    pub fn marker(&self, token: TokenId) -> Option<Marker> {
        self.shape.markers.iter().copied().find(|marker| marker.token == Some(token))
    }

    pub fn push(&mut self, text: &str) {
        self.scanner.push(text).into_iter().for_each(|symbol| self.read(symbol));
    }

    pub fn push_marker(&mut self, marker: Marker) {
        if marker.text == calls::xml::DSML_TOKEN {
            return self.push(marker.text);
        }
        self.scanner.finish().into_iter().for_each(|symbol| self.read(symbol));
        self.read(Symbol::Marker(marker));
    }

    /// Shows the stop strings a special token that has no text and is no marker.
    pub fn push_special_token(&mut self, spelling: &str) {
        if let Some(stand_in) = self.sink.stand_in(spelling).filter(|_| !self.is_reasoning()) {
            self.scanner.finish().into_iter().for_each(|symbol| self.read(symbol));
            self.missing_opener.finish(false).into_iter().for_each(|symbol| self.parse(symbol));
            self.sink.push_stand_in(stand_in);
        }
    }

    /// Parses and flushes everything that was held back. A reply `is_cut` if the model did not end
    /// it.
    pub fn finish(&mut self, is_cut: bool) {
        self.scanner.finish().into_iter().for_each(|symbol| self.read(symbol));
        self.calls_in_reasoning.finish(is_cut, &mut self.sink);
        self.thinking.finish().into_iter().for_each(|symbol| self.answer(symbol));
        self.missing_opener.finish(is_cut).into_iter().for_each(|symbol| self.parse(symbol));
        self.calls.finish(is_cut, &mut self.sink);
        self.sink.finish();
    }

    /// Takes the output that has been parsed since the last call.
    pub fn take(&mut self) -> Output {
        self.sink.take()
    }

    /// From now on, the answer ends at a stop string. Reasoning and calls never do.
    pub fn stop_at(&mut self, stops: StopMatcher) {
        self.sink.stop_at(stops);
    }

    /// The one that ended the answer, as of the last [`take`](Self::take).
    pub fn stop_string(&self) -> Option<&str> {
        self.sink.stop_string()
    }

    pub fn is_reasoning(&self) -> bool {
        self.thinking.is_reasoning() || self.calls.is_reasoning()
    }

    pub fn is_past_reasoning(&self) -> bool {
        self.thinking.is_past()
    }

    /// Whether the reasoning holds calls that would count if the turn ended now.
    pub fn has_calls_in_reasoning(&self) -> bool {
        self.calls_in_reasoning.has_valid_calls()
    }

    /// There are calls, and the arguments of each are a whole JSON object.
    pub fn has_complete_calls(&self) -> bool {
        self.sink.has_complete_calls()
    }

    /// Whether the reply may make only one call, and has completed it.
    pub fn has_ended(&self) -> bool {
        self.shape.single_call && self.has_complete_calls()
    }

    fn read(&mut self, symbol: Symbol) {
        if self.thinking.skips(symbol) {
            return;
        }
        if self.thinking.is_reasoning() {
            let closes = symbol.is(self.shape.thinking_tags.close);
            let held = &mut self.calls_in_reasoning;
            let reasoning = if closes { held.release() } else { held.push(symbol) };
            reasoning.into_iter().for_each(|symbol| self.sink.reasoning(symbol));
            if !closes {
                return;
            }
        }
        for symbol in self.thinking.push(symbol) {
            self.answer(symbol);
        }
    }

    fn answer(&mut self, symbol: Symbol) {
        if self.shape.syntax.answer_tags().iter().any(|tag| symbol.is(tag)) {
            return;
        }
        let is_first = !std::mem::replace(&mut self.has_answered, true);
        // A format's text may quote a marker, so only its very start can open a call.
        let is_other = |opener| !symbol.is(opener);
        if is_first && self.shape.has_format && self.shape.syntax.opener().is_some_and(is_other) {
            self.calls = Box::new(PlainText);
        }
        for symbol in self.missing_opener.push(symbol, self.calls.is_in_text()) {
            self.parse(symbol);
        }
    }

    fn parse(&mut self, symbol: Symbol) {
        if !self.has_ended() {
            self.calls.push(symbol, &mut self.sink);
        }
    }
}
