//! Finds calls where a model should not have put them: in reasoning that it never closes, and
//! after no opening marker.
//!
//! Only later text shows whether these are calls. So their symbols are held back while a second
//! parser tries them, and the reply's own parser gets them once that is known.

use std::sync::Arc;

use super::calls::{self, CallParser};
use super::{ReplyShape, Sink, Symbol};

struct Attempt {
    parser: Box<dyn CallParser>,
    sink: Sink,
    held: Vec<Symbol>,
}

impl Attempt {
    fn new(shape: &Arc<ReplyShape>) -> Self {
        Self { parser: calls::parser(shape), sink: Sink::new(shape.clone()), held: Vec::new() }
    }

    fn push(&mut self, symbol: Symbol) {
        self.parser.push(symbol, &mut self.sink);
        self.held.push(symbol);
    }

    /// Ends the reply, and says whether it has held whole calls.
    fn finish(&mut self, is_cut: bool) -> bool {
        self.parser.finish(is_cut, &mut self.sink);
        self.sink.finish();
        !is_cut && self.sink.has_complete_calls()
    }
}

/// A call in the reasoning is a draft if the reasoning closes, and is meant if the turn ends first.
pub struct CallsInReasoning {
    shape: Arc<ReplyShape>,
    openers: Vec<&'static str>,
    attempt: Option<Attempt>,
}

impl CallsInReasoning {
    pub fn new(shape: Arc<ReplyShape>) -> Self {
        let may_call = !shape.tools.is_empty() && !shape.has_format;
        let openers = if may_call { shape.syntax.openers() } else { Vec::new() };
        Self { shape, openers, attempt: None }
    }

    /// Gives back the symbols that are certainly reasoning.
    pub fn push(&mut self, symbol: Symbol) -> Vec<Symbol> {
        let mut reasoning = Vec::new();
        if let Some(attempt) = &mut self.attempt {
            attempt.push(symbol);
            if attempt.sink.has_calls() || !attempt.sink.has_text() {
                return reasoning;
            }
            reasoning = self.release();
            reasoning.pop();
        }
        if self.openers.iter().any(|opener| symbol.is(opener)) {
            self.attempt.insert(Attempt::new(&self.shape)).push(symbol);
        } else {
            reasoning.push(symbol);
        }
        reasoning
    }

    pub fn release(&mut self) -> Vec<Symbol> {
        self.attempt.take().map(|attempt| attempt.held).unwrap_or_default()
    }

    /// Ends the reply, and says whether what is held belongs to the answer.
    pub fn finish(&mut self, is_cut: bool) -> bool {
        self.attempt.as_mut().is_some_and(|attempt| attempt.finish(is_cut))
    }
}

/// Supplies the opener of a call that has another of its markers, or that is the whole answer. An
/// example in the middle of a text has neither, and stays text.
pub struct MissingOpener {
    shape: Arc<ReplyShape>,
    /// Unset under a grammar, which checks only the calls that have their opener.
    opener: Option<Symbol>,
    attempt: Option<Attempt>,
    has_marker: bool,
    has_text: bool,
    is_at_line_start: bool,
}

impl MissingOpener {
    pub fn new(shape: Arc<ReplyShape>) -> Self {
        let text = shape.syntax.opener().filter(|_| !shape.is_constrained());
        let opener = shape.markers.iter().find(|marker| Some(marker.text) == text);
        Self {
            opener: opener.copied().map(Symbol::Marker),
            shape,
            attempt: None,
            has_marker: false,
            has_text: false,
            is_at_line_start: true,
        }
    }

    /// Gives back the symbols for the reply's parser, which `is_in_text` or else in a call.
    pub fn push(&mut self, symbol: Symbol, is_in_text: bool) -> Vec<Symbol> {
        let letter = symbol.char_or_nul();
        let starts_name = std::mem::replace(&mut self.is_at_line_start, letter == '\n')
            && self.shape.tools.iter().any(|tool| tool.name.starts_with(letter));
        if let Some(opener) = self.opener
            && self.attempt.is_none()
            && is_in_text
            && (starts_name || "{[".contains(letter))
        {
            self.has_marker = false;
            self.attempt.insert(Attempt::new(&self.shape)).push(opener);
        }
        let Some(attempt) = &mut self.attempt else {
            self.has_text |= !symbol.is_blank();
            return vec![symbol];
        };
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

    pub fn finish(&mut self, is_cut: bool) -> Vec<Symbol> {
        let is_whole_answer = |it: &mut Attempt| it.finish(is_cut) && !it.sink.has_text();
        let is_call = !self.has_text && self.attempt.as_mut().is_some_and(is_whole_answer);
        self.release(is_call)
    }

    fn release(&mut self, is_call: bool) -> Vec<Symbol> {
        self.has_text = true;
        let held = self.attempt.take().into_iter().flat_map(|attempt| attempt.held);
        held.skip(usize::from(!is_call)).collect()
    }
}
