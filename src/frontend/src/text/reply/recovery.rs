//! Finds calls where a model should not have put them: in reasoning that it never closes, and
//! after no opening marker.
//!
//! Only later text shows whether these are calls. So their symbols are held back while a second
//! parser tries them. A grammar sees them as free text, so under one they are checked afterwards.

use std::sync::Arc;

use super::calls::{self, CallParser};
use super::{ReplyShape, Sink, Symbol};
use crate::request::{Output, ToolCall};

/// Whether a whole call matches its tool's schema or grammar.
pub type CallCheck = Arc<dyn Fn(&ToolCall) -> bool + Send + Sync>;

struct Attempt {
    parser: Box<dyn CallParser>,
    sink: Sink,
    held: Vec<Symbol>,
    check: Option<CallCheck>,
    checked_calls: usize,
    has_invalid_call: bool,
}

impl Attempt {
    fn new(shape: &Arc<ReplyShape>, check: Option<CallCheck>) -> Self {
        Self {
            parser: calls::parser(shape),
            sink: Sink::new(shape.clone()),
            held: Vec::new(),
            check,
            checked_calls: 0,
            has_invalid_call: false,
        }
    }

    fn push(&mut self, symbol: Symbol) {
        self.parser.push(symbol, &mut self.sink);
        self.held.push(symbol);
        self.check_new_calls();
    }

    /// Ends the reply, and says whether it has held valid calls.
    fn finish(&mut self, is_cut: bool) -> bool {
        self.parser.finish(is_cut, &mut self.sink);
        self.sink.finish();
        self.check_new_calls();
        !is_cut && self.has_valid_calls()
    }

    fn has_valid_calls(&self) -> bool {
        self.sink.has_complete_calls() && !self.has_invalid_call
    }

    fn check_new_calls(&mut self) {
        if let Some(check) = self.check.as_ref().filter(|_| self.has_valid_calls()) {
            let new = &self.sink.untaken_calls()[self.checked_calls..];
            self.has_invalid_call = !new.iter().all(|it| check(&it.call));
            self.checked_calls += new.len();
        }
    }
}

/// A call in the reasoning is a draft if the reasoning closes, and is meant if the turn ends first.
pub struct CallsInReasoning {
    shape: Arc<ReplyShape>,
    check: Option<CallCheck>,
    openers: Vec<&'static str>,
    attempt: Option<Attempt>,
}

impl CallsInReasoning {
    pub fn new(shape: Arc<ReplyShape>, check: Option<CallCheck>) -> Self {
        let openers = if shape.tools.is_empty() { Vec::new() } else { shape.syntax.openers() };
        Self { shape, check, openers, attempt: None }
    }

    /// Gives back the symbols that are certainly reasoning.
    pub fn push(&mut self, symbol: Symbol) -> Vec<Symbol> {
        let opens = self.openers.iter().any(|opener| symbol.is(opener));
        // Calls that are invalid, or that the model has gone on to reason about, were drafts.
        let is_draft =
            |it: &Attempt| it.parser.is_in_text() && (it.sink.has_text() || !it.has_valid_calls());
        let was_draft = opens && self.attempt.as_ref().is_some_and(is_draft);
        let mut reasoning = if was_draft { self.release() } else { Vec::new() };
        if let Some(attempt) = &mut self.attempt {
            attempt.push(symbol);
            if attempt.sink.has_calls() || !attempt.sink.has_text() {
                return reasoning;
            }
            reasoning = self.release();
            reasoning.pop();
        }
        if opens {
            self.attempt.insert(Attempt::new(&self.shape, self.check.clone())).push(symbol);
        } else {
            reasoning.push(symbol);
        }
        reasoning
    }

    pub fn release(&mut self) -> Vec<Symbol> {
        self.attempt.take().map(|attempt| attempt.held).unwrap_or_default()
    }

    pub fn has_valid_calls(&self) -> bool {
        self.attempt.as_ref().is_some_and(Attempt::has_valid_calls)
    }

    /// Ends the reply, and gives `sink` what is held, as calls or as reasoning.
    pub fn finish(&mut self, is_cut: bool, sink: &mut Sink) {
        let Some(mut attempt) = self.attempt.take() else { return };
        if !attempt.finish(is_cut) {
            return attempt.held.into_iter().for_each(|symbol| sink.reasoning(symbol));
        }
        let Output { calls, text, .. } = attempt.sink.take();
        for ToolCall { name, arguments, .. } in calls.into_iter().map(|it| it.call) {
            if sink.open_call(&name) {
                sink.arguments(arguments.chars());
                sink.complete_call();
            }
        }
        let write = if self.shape.has_free_text() { Sink::text } else { Sink::reasoning };
        text.chars().for_each(|letter| write(sink, Symbol::Char(letter)));
    }
}

/// Supplies the opener of a call that has another of its markers, or that is the whole answer. An
/// example in the middle of a text has neither, and stays text.
pub struct MissingOpener {
    shape: Arc<ReplyShape>,
    check: Option<CallCheck>,
    opener: Option<Symbol>,
    attempt: Option<Attempt>,
    has_marker: bool,
    has_text: bool,
    is_at_line_start: bool,
}

impl MissingOpener {
    pub fn new(shape: Arc<ReplyShape>, check: Option<CallCheck>) -> Self {
        let text = shape.syntax.opener().filter(|_| shape.has_free_text());
        let opener = shape.markers.iter().find(|marker| Some(marker.text) == text);
        Self {
            opener: opener.copied().map(Symbol::Marker),
            shape,
            check,
            attempt: None,
            has_marker: false,
            has_text: false,
            is_at_line_start: true,
        }
    }

    /// Gives back the symbols for the reply's parser, which `is_in_text` or else in a call.
    pub fn push(&mut self, symbol: Symbol, is_in_text: bool) -> Vec<Symbol> {
        let letter = symbol.char_or_nul();
        let names = self.shape.tools.iter().map(|tool| tool.name.as_str());
        let starts_name = std::mem::replace(&mut self.is_at_line_start, letter == '\n')
            && names.chain(self.shape.syntax.before_name()).any(|it| it.starts_with(letter));
        if let Some(opener) = self.opener
            && self.attempt.is_none()
            && is_in_text
            && (starts_name || "{[".contains(letter))
        {
            self.has_marker = false;
            self.attempt.insert(Attempt::new(&self.shape, self.check.clone())).push(opener);
        }
        let Some(attempt) = &mut self.attempt else {
            self.has_text |= !symbol.is_blank();
            return vec![symbol];
        };
        if self.check.is_some() {
            return self.push_under_grammar(symbol);
        }
        // A model that writes the opener now has not forgotten it, so what it wrote was an example.
        let was_example =
            Some(symbol) == self.opener && !self.has_marker && attempt.sink.is_between_calls();
        attempt.push(symbol);
        self.has_marker |= symbol.is_marker();
        if was_example || attempt.sink.has_text() {
            self.release(false)
        } else if self.has_marker && attempt.sink.has_calls() {
            self.release(true)
        } else {
            Vec::new()
        }
    }

    /// Holds the calls until they are over, so that none streams unchecked. The grammar takes over
    /// at any opener.
    fn push_under_grammar(&mut self, symbol: Symbol) -> Vec<Symbol> {
        let Some(attempt) = &mut self.attempt else { return vec![symbol] };
        let opens =
            symbol.is_marker() && self.shape.syntax.openers().iter().any(|it| symbol.is(it));
        if !opens {
            attempt.push(symbol);
            self.has_marker |= symbol.is_marker();
        }
        let is_over = opens || self.has_marker && attempt.parser.is_in_text();
        if !is_over && !attempt.sink.has_text() {
            return Vec::new();
        }
        let is_call = is_over && self.has_marker && attempt.has_valid_calls();
        self.release(is_call).into_iter().chain(opens.then_some(symbol)).collect()
    }

    pub fn finish(&mut self, is_cut: bool) -> Vec<Symbol> {
        let are_calls = |it: &mut Attempt| it.finish(is_cut) && !it.sink.has_text();
        let is_marked = self.has_marker && self.check.is_some();
        let is_call = (is_marked || !self.has_text) && self.attempt.as_mut().is_some_and(are_calls);
        self.release(is_call)
    }

    fn release(&mut self, is_call: bool) -> Vec<Symbol> {
        self.has_text = true;
        let held = self.attempt.take().into_iter().flat_map(|attempt| attempt.held);
        held.skip(usize::from(!is_call)).collect()
    }
}
