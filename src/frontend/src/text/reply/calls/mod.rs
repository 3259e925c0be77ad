//! The ways in which models write tool calls, one file each.
//!
//! A parser holds text back until it has read the name of one of the request's tools and the start
//! of its arguments. If it never does, that text is given back; once it has, the arguments stream.

pub mod harmony;
pub mod hermes;
pub mod json;
pub mod lfm2;
pub mod llama3;
pub mod mistral;
mod python;
pub mod qwen_xml;

use super::{ReplyShape, Sink, Symbol};

/// Mistral's templates refuse any id but nine letters and digits.
pub const CALL_ID_LENGTH: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallSyntax {
    Hermes,
    QwenXml,
    Llama3,
    Mistral(mistral::Form),
    Lfm2,
    Harmony,
}

impl CallSyntax {
    /// Hermes is the default, being the easiest to explain to a model that knows none.
    pub fn detect(template: &str, has_token: &dyn Fn(&str) -> bool) -> Self {
        let writes = |text| template.contains(text);
        if writes(harmony::CHANNEL) && writes(harmony::MESSAGE) {
            Self::Harmony
        } else if writes(qwen_xml::FUNCTION) && writes(qwen_xml::PARAMETER) {
            Self::QwenXml
        } else if writes(hermes::OPEN) {
            Self::Hermes
        } else if writes(mistral::CALLS) {
            Self::Mistral(mistral::Form::of(template))
        } else if writes(lfm2::OPEN) || has_token(lfm2::OPEN) {
            Self::Lfm2
        } else if writes("<|start_header_id|>") && writes("ipython") {
            Self::Llama3
        } else {
            Self::Hermes
        }
    }

    pub fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes => &[hermes::OPEN, hermes::CLOSE],
            Self::QwenXml => qwen_xml::MARKERS,
            Self::Llama3 => &[llama3::PYTHON_TAG],
            Self::Mistral(_) => &[mistral::CALLS, mistral::CALL_ID, mistral::ARGUMENTS],
            Self::Lfm2 => &[lfm2::OPEN, lfm2::CLOSE],
            Self::Harmony => harmony::MARKERS,
        }
    }

    /// The marker that starts the calls, where one may appear in the middle of the text.
    pub fn opener(self) -> Option<&'static str> {
        match self {
            Self::Hermes | Self::QwenXml => Some(hermes::OPEN),
            Self::Mistral(_) => Some(mistral::CALLS),
            Self::Lfm2 => Some(lfm2::OPEN),
            Self::Llama3 | Self::Harmony => None,
        }
    }
}

pub(super) trait CallParser: Send + Sync {
    fn push(&mut self, symbol: Symbol, sink: &mut Sink);

    /// For a syntax that marks up the reasoning too.
    fn is_reasoning(&self) -> bool {
        false
    }

    /// For what the parser holds itself. The sink gives back what it was asked to hold.
    fn finish(&mut self, _: &mut Sink) {}
}

pub(super) fn parser(shape: &ReplyShape) -> Box<dyn CallParser> {
    match shape.syntax {
        CallSyntax::Harmony => Box::new(harmony::Harmony::new(shape.stage)),
        _ if shape.tools.is_empty() => Box::new(PlainText),
        CallSyntax::Hermes => Box::new(hermes::Hermes::Text),
        CallSyntax::QwenXml => Box::new(qwen_xml::QwenXml::Text),
        CallSyntax::Llama3 => Box::new(llama3::Llama3::Start),
        CallSyntax::Mistral(_) => Box::new(mistral::Mistral::Text),
        CallSyntax::Lfm2 => Box::new(lfm2::Lfm2::Text),
    }
}

pub(super) struct PlainText;

impl CallParser for PlainText {
    fn push(&mut self, symbol: Symbol, sink: &mut Sink) {
        sink.text(symbol);
    }
}

/// Whether `letter` may be part of a tool's name. No syntax gives these a meaning.
pub fn is_name_letter(letter: char) -> bool {
    letter.is_alphanumeric() || "_-.:/".contains(letter)
}
