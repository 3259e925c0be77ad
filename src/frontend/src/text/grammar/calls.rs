//! Tool calls in each model's own syntax, as its parser in `reply::calls` reads them.

use super::arguments;
use super::lark::{ANY_TEXT, Lark, literal, one_of};
use crate::request::Tool;
use crate::text::reply::calls::{CALL_ID_LENGTH, deepseek, gemma, harmony, hermes, mistral, xml};
use crate::text::reply::{CallSyntax, ReplyShape};

/// The indent that some families give each call in a list.
const INDENT: &str = r"/\n {0,8}/";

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
    let more = |expression: String| match shape.single_call {
        true => String::new(),
        false => format!("({expression})*"),
    };
    let list = |punctuation: [&str; 3]| {
        let [before, between, after] = punctuation.map(literal);
        format!("{before} {call} {} {after}", more(format!("{between} {call}")))
    };
    let open = lark.marker(opener);
    // What follows each of the syntax's openers, and the gap before the first may come again.
    let (after_openers, gap) = match shape.syntax {
        CallSyntax::Json(forms) => {
            let after_opener = |form: &hermes::Form| {
                let further = more(format!(r#""," (" " | {INDENT}) {call}"#));
                let calls = match form.is_list() {
                    true => format!("{INDENT}? {call} {further} {INDENT}?"),
                    false => call.clone(),
                };
                let close = form.close.map(|it| lark.marker(it)).unwrap_or_default();
                format!("{} {calls} {} {close}", literal(form.before), literal(form.after))
            };
            (forms.iter().map(after_opener).collect(), (!forms[0].is_list()).then_some(r#""\n""#))
        }
        CallSyntax::Xml(xml::Form::Glm) => (vec![call.clone()], Some(r#""\n"?"#)),
        CallSyntax::Xml(form) => {
            let [function, close] =
                [form.tags().function, form.tags().close].map(|it| lark.marker(it));
            let is_list = form == xml::Form::Dsml;
            let line = format!(r#"{function} {call} "\n""#);
            let further = if is_list { more(line.clone()) } else { String::new() };
            let without_opener = format!(r#"{call} "\n" {further} {close}"#);
            let whole = format!(r#""\n" {function} {without_opener}"#);
            (vec![whole, without_opener], (!is_list).then_some(r#""\n""#))
        }
        CallSyntax::DeepSeek(form) => {
            let [begin, close] = [deepseek::CALL, deepseek::CLOSE].map(|it| lark.marker(it));
            let further = more(format!("{} {begin} {call}", literal(form.between_calls())));
            let without_opener = format!("{call} {further} {close}");
            (vec![format!("{begin} {without_opener}"), without_opener], None)
        }
        CallSyntax::Mistral(mistral::Form::List) => {
            (vec![format!(r#"" "? {}"#, list(["[", ", ", "]"]))], None)
        }
        CallSyntax::Pythonic(form) => {
            (vec![format!("{} {}", list(form.punctuation), lark.marker(form.close))], None)
        }
        _ => (vec![call.clone()], Some("")),
    };
    let usual = format!("{open} {}", after_openers[0]);
    let further = gap.map(|gap| more(format!("{gap} {usual}"))).unwrap_or_default();
    let in_text = shape.syntax.openers().into_iter().zip(&after_openers);
    let in_text = one_of(in_text.map(|(open, rest)| format!("{} {rest}", lark.text_through(open))));
    // A call with no opener has the other markers. DSML's token is part of its opener.
    let mut others = shape.syntax.markers();
    others.retain(|it| !shape.syntax.openers().contains(it) && *it != xml::DSML_TOKEN);
    let text = lark.text_with(&others);
    Calls {
        alone: format!("{usual} {further}"),
        among_text: Some(format!("({text} {in_text})* {text} {ANY_TEXT}")),
    }
}

/// The rule for one call, without the marker that opens it.
fn call(lark: &mut Lark, syntax: CallSyntax, tool: &Tool) -> String {
    let name = &tool.name;
    let mut as_object = |form: &hermes::Form| {
        let keys = format!(r#""{}": "{name}", "{}": "#, form.name_key, form.arguments_key);
        let head = match form.id_key {
            Some(key) => {
                let [before, after] = [format!(r#"{{"{key}": ""#), format!(r#"", {keys}"#)];
                format!("{} /[0-9]{{1,4}}/ {}", literal(&before), literal(&after))
            }
            None => literal(&format!("{{{keys}")),
        };
        format!(r#"{head} {} "}}""#, arguments::json(lark, tool))
    };
    match syntax {
        CallSyntax::Json(forms) => as_object(&forms[0]),
        CallSyntax::Llama3 => {
            as_object(&hermes::Form { arguments_key: "parameters", ..hermes::HERMES })
        }
        CallSyntax::Mistral(mistral::Form::List) => as_object(&hermes::HERMES),
        CallSyntax::Mistral(form) => {
            let id = format!("{} /[a-zA-Z0-9]{{{CALL_ID_LENGTH}}}/", lark.marker(mistral::CALL_ID));
            let id = if form == mistral::Form::WithId { &id } else { "" };
            let marker = lark.marker(mistral::ARGUMENTS);
            format!("{} {id} {marker} {}", literal(name), arguments::json(lark, tool))
        }
        CallSyntax::Xml(form) => {
            let head = match form {
                xml::Form::Qwen => literal(&format!("{name}>\n")),
                xml::Form::Glm => format!(r#"{} "\n"?"#, literal(name)),
                xml::Form::Dsml => literal(&format!("{name}\">\n")),
            };
            let parameters = arguments::xml(lark, form, tool);
            format!("{head} {parameters} {}", lark.marker(form.tags().end_function))
        }
        CallSyntax::DeepSeek(form) => {
            let [head, before, after] = form.parts(name).map(|it| literal(&it));
            let [separator, end] =
                [deepseek::SEPARATOR, deepseek::END_CALL].map(|it| lark.marker(it));
            format!("{head} {separator} {before} {} {after} {end}", arguments::json(lark, tool))
        }
        CallSyntax::Gemma => {
            let head = literal(&format!("{}{name}", gemma::BEFORE_NAME));
            format!("{head} {} {}", super::gemma::arguments(lark, tool), lark.marker(gemma::CLOSE))
        }
        CallSyntax::Pythonic(_) => {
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
