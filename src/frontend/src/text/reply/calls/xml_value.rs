//! One parameter's value in an XML call, and where it ends.
//!
//! Nothing in a value is escaped, so a tag may be part of it, and models also forget to close one.
//! A tag that could end the value is held back until what follows shows whether it does.

use std::mem::take;

use serde_json::Value;

use super::json::escaped;
use super::python::Literal;
use super::xml::Form;
use super::{Sink, Symbol};
use crate::text::schema_types::Types;

/// A string is streamed. Any other value is held until it can be read whole.
#[derive(Clone)]
pub(super) struct XmlValue {
    form: Form,
    is_constrained: bool,
    types: Types,
    /// Whether a line break came first, so that the closing tag should start a line too.
    has_own_lines: Option<bool>,
    is_at_line_start: bool,
    /// How many parameters the value has quoted the start of, but not the end.
    quoted_parameters: usize,
    text: String,
    ending: Option<Ending>,
}

/// Tags that may be the end of the value.
#[derive(Clone)]
struct Ending {
    held: Vec<Symbol>,
    last_tag: Symbol,
    /// They start with the value's closing tag, in the place where one is expected.
    is_likely: bool,
    /// The key so far, if the last tag opens a parameter.
    key: String,
    has_text: bool,
}

enum Verdict {
    Wait,
    Ends,
    Quoted,
}

impl XmlValue {
    pub fn open(form: Form, is_constrained: bool, types: Types, sink: &mut Sink) -> Self {
        sink.arguments(types.is_only_string().then_some('"'));
        Self {
            form,
            is_constrained,
            types,
            has_own_lines: (form != Form::Qwen).then_some(false),
            is_at_line_start: true,
            quoted_parameters: 0,
            text: String::new(),
            ending: None,
        }
    }

    /// Once the value has ended, gives back the symbols that follow it.
    pub fn push(
        &mut self,
        symbol: Symbol,
        is_next_key: impl Fn(&str, &Sink) -> bool,
        sink: &mut Sink,
    ) -> Option<Vec<Symbol>> {
        if let Some(mut ending) = self.ending.take() {
            match self.judge(&mut ending, symbol, |key| is_next_key(key, sink)) {
                Verdict::Quoted => ending.held.into_iter().for_each(|it| self.append(it, sink)),
                verdict => {
                    ending.held.push(symbol);
                    self.ending = Some(ending);
                    return matches!(verdict, Verdict::Ends).then(|| self.close(sink));
                }
            }
        }
        let tags = self.form.tags();
        let is_in_place = self.is_at_line_start || self.has_own_lines != Some(true);
        let is_closer = symbol.is(tags.end_parameter);
        let follows_value = [tags.parameter, tags.end_function, tags.close].map(|it| symbol.is(it));
        if is_closer || follows_value.contains(&true) && is_in_place && !self.is_constrained {
            self.ending = Some(Ending {
                held: vec![symbol],
                last_tag: symbol,
                is_likely: is_closer && is_in_place && self.quoted_parameters == 0,
                key: String::new(),
                has_text: false,
            });
        } else {
            self.append(symbol, sink);
        }
        None
    }

    /// As [`push`](Self::push), at the end of the reply.
    pub fn finish(&mut self, is_cut: bool, sink: &mut Sink) -> Option<Vec<Symbol>> {
        let close = self.form.tags().close;
        if !is_cut || self.ending.as_ref().is_some_and(|it| it.is_likely || it.last_tag.is(close)) {
            return Some(self.close(sink));
        }
        let held = self.ending.take().map(|ending| ending.held).unwrap_or_default();
        held.into_iter().for_each(|symbol| self.append(symbol, sink));
        sink.arguments(escaped(self.text.drain(..)).chars());
        None
    }

    fn judge(&self, it: &mut Ending, next: Symbol, is_next_key: impl Fn(&str) -> bool) -> Verdict {
        let ends_if = |ends| if ends { Verdict::Ends } else { Verdict::Quoted };
        let (tags, letter) = (self.form.tags(), next.char_or_nul());
        if self.is_constrained {
            // The grammar ends a string at the first closing tag, which in Qwen's ends a line.
            let is_json = || serde_json::from_str::<Value>(&self.text).is_ok();
            return ends_if(match self.form {
                Form::Qwen => letter == '\n',
                Form::Glm | Form::Dsml => self.types.may_be_string() || is_json(),
            });
        }
        let is_after_closer = it.last_tag.is(tags.end_parameter);
        if it.last_tag.is(tags.parameter) {
            if self.form.ends_key(next) || next.is_marker() || letter == '\n' {
                return ends_if(self.form.ends_key(next) && is_next_key(&it.key));
            }
            it.key.push(letter);
        } else if next.is_blank() {
            it.is_likely |= is_after_closer && letter == '\n' && self.quoted_parameters == 0;
        } else if next.is(tags.open) || next.is(tags.function) {
            if !it.has_text {
                return ends_if(it.is_likely || !is_after_closer);
            }
        } else if it.last_tag.is(tags.close) {
            // Words after the call are part of the value only if the value is closed after them.
            it.has_text = true;
            if next.is(tags.end_parameter) {
                return Verdict::Quoted;
            }
        } else if next.is(tags.close)
            || is_after_closer && (next.is(tags.end_function) || next.is(tags.parameter))
        {
            it.last_tag = next;
            if it.is_likely {
                return Verdict::Ends;
            }
        } else {
            return Verdict::Quoted;
        }
        Verdict::Wait
    }

    fn append(&mut self, symbol: Symbol, sink: &mut Sink) {
        let tags = self.form.tags();
        self.quoted_parameters += usize::from(symbol.is(tags.parameter));
        self.quoted_parameters =
            self.quoted_parameters.saturating_sub(symbol.is(tags.end_parameter).into());
        for letter in symbol.spelling() {
            self.is_at_line_start = letter == '\n';
            if self.has_own_lines.is_none() && *self.has_own_lines.insert(letter == '\n') {
                continue;
            }
            self.text.push(letter);
            if self.types.is_only_string() {
                // The last line break may belong to the next tag.
                let certain = self.text.len() - usize::from(letter == '\n');
                sink.arguments(escaped(self.text.drain(..certain)).chars());
            }
        }
    }

    fn close(&mut self, sink: &mut Sink) -> Vec<Symbol> {
        let held = self.ending.take().map(|ending| ending.held).unwrap_or_default();
        let has_closer = held.first().is_some_and(|it| it.is(self.form.tags().end_parameter));
        let whole = take(&mut self.text);
        let is_exact = has_closer && self.form != Form::Qwen;
        let text = whole.strip_suffix('\n').filter(|_| !is_exact).unwrap_or(&whole);
        if self.types.is_only_string() {
            sink.arguments(escaped(text.chars()).chars().chain(['"']));
            return held;
        }
        let fits = |json: &String| {
            serde_json::from_str(json).is_ok_and(|value| self.types.allow_unquoted(&value))
        };
        let json = [text.trim().to_owned(), Literal::convert(text)].into_iter().find(fits);
        sink.arguments(json.unwrap_or_else(|| Value::from(text).to_string()).chars());
        held
    }
}
