//! Tool calls in each model's own syntax, as its parser in `reply::calls` reads them.

use super::arguments;
use super::lark::{ANY_TEXT, Lark, literal, one_of};
use crate::request::Tool;
use crate::text::reply::calls::mistral::Form;
use crate::text::reply::calls::{CALL_ID_LENGTH, harmony, hermes, lfm2, mistral, qwen_xml};
use crate::text::reply::{CallSyntax, ReplyShape};

pub struct Calls {
    /// One or more calls, and nothing else.
    pub alone: String,
    /// Free text with any number of calls in it, where the syntax allows that.
    pub among_text: Option<String>,
}

pub fn calls(lark: &mut Lark, shape: &ReplyShape) -> Calls {
    let any_call = one_of(shape.tools.iter().map(|tool| call(lark, shape.syntax, tool)));
    let call = lark.rule(&any_call);
    let Some(opener) = shape.syntax.opener() else {
        return Calls { alone: call, among_text: None };
    };
    let more = |separator: String| match shape.single_call {
        true => String::new(),
        false => format!("({separator} {call})*"),
    };
    let (open, list) = (lark.marker(opener), format!(r#""[" {call} {} "]""#, more(literal(", "))));
    let (after_opener, further) = match shape.syntax {
        CallSyntax::Mistral(Form::List) => (format!(r#"" "? {list}"#), String::new()),
        CallSyntax::Lfm2 => (format!("{list} {}", lark.marker(lfm2::CLOSE)), String::new()),
        CallSyntax::Mistral(_) => (call.clone(), more(open.clone())),
        _ => (call.clone(), more(format!(r#""\n" {open}"#))),
    };
    Calls {
        alone: format!("{open} {after_opener} {further}"),
        among_text: Some(format!("({} {after_opener})* {ANY_TEXT}", lark.text_through(opener))),
    }
}

/// The rule for one call, without the opening marker if the syntax has one.
fn call(lark: &mut Lark, syntax: CallSyntax, tool: &Tool) -> String {
    let name = &tool.name;
    let mut as_object = |key: &str| {
        let head = literal(&format!(r#"{{"name": "{name}", "{key}": "#));
        format!(r#"{head} {} "}}""#, arguments::json(lark, tool))
    };
    match syntax {
        CallSyntax::Hermes => {
            format!(r#""\n" {} "\n" {}"#, as_object("arguments"), lark.marker(hermes::CLOSE))
        }
        CallSyntax::Llama3 => as_object("parameters"),
        CallSyntax::Mistral(Form::List) => as_object("arguments"),
        CallSyntax::Mistral(form) => {
            let id = format!("{} /[a-zA-Z0-9]{{{CALL_ID_LENGTH}}}/", lark.marker(mistral::CALL_ID));
            let id = if form == Form::WithId { &id } else { "" };
            let marker = lark.marker(mistral::ARGUMENTS);
            format!("{} {id} {marker} {}", literal(name), arguments::json(lark, tool))
        }
        CallSyntax::QwenXml => {
            let [function, end, close] =
                [qwen_xml::FUNCTION, qwen_xml::END_FUNCTION, hermes::CLOSE]
                    .map(|it| lark.marker(it));
            let (name, parameters) = (literal(&format!("{name}>\n")), arguments::xml(lark, tool));
            format!(r#""\n" {function} {name} {parameters} {end} "\n" {close}"#)
        }
        CallSyntax::Lfm2 => {
            format!(r#"{} {} ")""#, literal(&format!("{name}(")), arguments::keywords(lark, tool))
        }
        CallSyntax::Harmony => {
            let [channel, constrain, message] =
                [harmony::CHANNEL, harmony::CONSTRAIN, harmony::MESSAGE].map(|it| lark.marker(it));
            let recipient = literal(&format!("commentary to=functions.{name} "));
            let arguments = arguments::json(lark, tool);
            format!(r#"{channel} {recipient} {constrain} "json" {message} {arguments}"#)
        }
    }
}
