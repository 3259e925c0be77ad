//! The ways in which models write tool calls, one file each.
//!
//! A parser holds text back until it has read the name of one of the request's tools and the start
//! of its arguments. If it never does, that text is given back; once it has, the arguments stream.

pub mod deepseek;
pub mod gemma;
pub mod harmony;
pub mod hermes;
pub mod json;
pub mod llama3;
pub mod mistral;
mod python;
pub mod pythonic;
pub mod xml;
mod xml_value;

use super::{ReplyShape, Sink, Symbol};
use crate::request::ToolCall;

/// Mistral's templates refuse any id but nine letters and digits.
pub const CALL_ID_LENGTH: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallSyntax {
    /// JSON objects between markers. The first form is written, and any of them is read.
    Json(&'static [hermes::Form]),
    Xml(xml::Form),
    DeepSeek(deepseek::Form),
    Llama3,
    Mistral(mistral::Form),
    Pythonic(pythonic::Form),
    Gemma,
    Harmony,
}

impl CallSyntax {
    /// The easiest syntax to explain to a model that knows none of these.
    pub const HERMES: Self = Self::Json(&[hermes::HERMES]);
    const PHI: Self = Self::Json(&[hermes::PHI, hermes::PHI_TOKENS, hermes::HERMES]);
    const COMMAND_R: Self = Self::Json(&[hermes::COMMAND_R]);

    pub fn detect(template: &str, has_token: &dyn Fn(&str) -> bool) -> Option<Self> {
        let writes = |text| template.contains(text);
        let [qwen, glm] = [xml::Form::Qwen, xml::Form::Glm].map(xml::Form::tags);
        let (lfm2, olmo) = (pythonic::LFM2, pythonic::OLMO);
        let signs = [
            (writes(harmony::CHANNEL) && writes(harmony::MESSAGE), Self::Harmony),
            (writes(gemma::OPEN) && writes(gemma::QUOTE), Self::Gemma),
            (writes(qwen.function) && writes(qwen.parameter), Self::Xml(xml::Form::Qwen)),
            (writes(glm.parameter), Self::Xml(xml::Form::Glm)),
            (writes(xml::DSML_TOKEN), Self::Xml(xml::Form::Dsml)),
            (writes(deepseek::CALL), Self::DeepSeek(deepseek::Form::of(template))),
            (writes(hermes::COMMAND_R.open) || writes(hermes::RESPONSE_TAGS[0]), Self::COMMAND_R),
            (
                writes(hermes::PHI.open) || writes("<|/tool|>") || writes("<|/tool_call|>"),
                Self::PHI,
            ),
            (writes(hermes::OPEN), Self::HERMES),
            (writes(hermes::GRANITE.open), Self::Json(&[hermes::GRANITE, hermes::HERMES])),
            (writes(hermes::NEMOTRON.open), Self::Json(&[hermes::NEMOTRON])),
            (writes("Action:") && writes("tool_name"), Self::Json(&[hermes::COMMAND_R_PLUS])),
            (writes(mistral::CALLS), Self::Mistral(mistral::Form::of(template))),
            (writes(lfm2.open) || has_token(lfm2.open), Self::Pythonic(lfm2)),
            (writes(olmo.open) && writes("<functions>"), Self::Pythonic(olmo)),
            (writes("<|start_header_id|>") && writes("ipython"), Self::Llama3),
        ];
        signs.into_iter().find_map(|(is_shown, syntax)| is_shown.then_some(syntax))
    }

    /// Whether the model keeps to this syntax even if its template has no place for tools.
    pub fn needs_no_template(self) -> bool {
        matches!(self, Self::Harmony | Self::DeepSeek(_) | Self::PHI | Self::COMMAND_R)
    }

    pub fn markers(self) -> Vec<&'static str> {
        match self {
            Self::Json(forms) => {
                forms.iter().flat_map(|form| [Some(form.open), form.close]).flatten().collect()
            }
            Self::Xml(form) => form.markers(),
            Self::DeepSeek(_) => {
                use deepseek::{CALL, CLOSE, END_CALL, OPEN, SEPARATOR};
                vec![OPEN, CLOSE, CALL, END_CALL, SEPARATOR]
            }
            Self::Llama3 => vec![llama3::PYTHON_TAG],
            Self::Mistral(_) => vec![mistral::CALLS, mistral::CALL_ID, mistral::ARGUMENTS],
            Self::Pythonic(form) => vec![form.open, form.close],
            Self::Gemma => vec![gemma::OPEN, gemma::CLOSE, gemma::QUOTE],
            Self::Harmony => harmony::MARKERS.into(),
        }
    }

    /// The markers around an answer, which are no part of it.
    pub fn answer_tags(self) -> &'static [&'static str] {
        if self == Self::COMMAND_R { &hermes::RESPONSE_TAGS } else { &[] }
    }

    /// The tokens that end a turn in this syntax, though a past turn may be written without them.
    pub fn turn_ends(self) -> &'static [&'static str] {
        match self {
            Self::Harmony => &[harmony::CALL, harmony::RETURN],
            Self::Gemma => &[gemma::RESULT],
            Self::Llama3 => &["<|eom_id|>"],
            Self::Xml(xml::Form::Glm) => &["<|observation|>"],
            _ => &[],
        }
    }

    /// The marker that starts the calls, where one may appear in the middle of the text.
    pub fn opener(self) -> Option<&'static str> {
        self.openers().first().copied()
    }

    /// The [`opener`](Self::opener), and then the other markers at which the parser starts a call.
    pub fn openers(self) -> Vec<&'static str> {
        match self {
            Self::Json(forms) => forms.iter().map(|form| form.open).collect(),
            Self::Xml(form) => vec![form.tags().open, form.tags().function],
            Self::DeepSeek(_) => vec![deepseek::OPEN, deepseek::CALL],
            Self::Mistral(_) => vec![mistral::CALLS],
            Self::Pythonic(form) => vec![form.open],
            Self::Gemma => vec![gemma::OPEN],
            Self::Llama3 | Self::Harmony => Vec::new(),
        }
    }

    /// The word between the opener and the tool's name.
    pub fn before_name(self) -> Option<&'static str> {
        (self == Self::Gemma).then_some(gemma::BEFORE_NAME)
    }

    /// Formats calls, for a template that cannot write them.
    pub fn write(self, calls: &[ToolCall]) -> String {
        match self {
            Self::Json(forms) => forms[0].write(calls),
            Self::DeepSeek(form) => form.write(calls),
            Self::Pythonic(form) => pythonic::write(form, calls),
            _ => hermes::HERMES.write(calls),
        }
    }
}

pub(super) trait CallParser: Send + Sync {
    fn push(&mut self, symbol: Symbol, sink: &mut Sink);

    /// For a syntax that marks up the reasoning too.
    fn is_reasoning(&self) -> bool {
        false
    }

    /// Whether the parser is outside any call, so that a missing opener could belong here.
    fn is_in_text(&self) -> bool {
        false
    }

    /// For what the parser holds itself. The sink gives back what it was asked to hold. A reply
    /// `is_cut` if the model did not end it.
    fn finish(&mut self, _is_cut: bool, _: &mut Sink) {}
}

pub(super) fn parser(shape: &ReplyShape) -> Box<dyn CallParser> {
    match shape.syntax {
        CallSyntax::Harmony => Box::new(harmony::Harmony::new(shape.stage)),
        _ if shape.tools.is_empty() => Box::new(PlainText),
        CallSyntax::Json(forms) => Box::new(hermes::Hermes::new(forms)),
        CallSyntax::Xml(form) => Box::new(xml::Xml::new(form, shape.is_constrained())),
        CallSyntax::DeepSeek(_) => Box::new(deepseek::DeepSeek::Text),
        CallSyntax::Llama3 => Box::new(llama3::Llama3::Start),
        CallSyntax::Mistral(_) => Box::new(mistral::Mistral::Text),
        CallSyntax::Pythonic(form) => Box::new(pythonic::Pythonic::new(form)),
        CallSyntax::Gemma => Box::new(gemma::Gemma::Text),
    }
}

/// Puts the parser in the state `after` once a call's arguments have ended. A symbol that they did not
/// take is read again from there.
fn follow_arguments<P: CallParser>(
    parser: &mut P,
    after: P,
    progress: json::Progress,
    symbol: Symbol,
    sink: &mut Sink,
) {
    if progress != json::Progress::More {
        *parser = after;
    }
    if progress == json::Progress::Broken {
        parser.push(symbol, sink);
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
