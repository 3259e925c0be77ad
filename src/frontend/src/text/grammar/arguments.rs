//! The grammar that constrains a call's arguments to the tool's schema.
//!
//! A syntax that names its parameters one by one gets them in that form if they can be checked one
//! by one. Otherwise it gets a JSON object, which its parser also reads.

use anyhow::{Context, Result};
use llguidance::api::GrammarWithLexer;
use serde_json::{Value, json};

use super::format::json_schema;
use super::lark::{Lark, literal, one_of};
use super::schema::{self, Steps, Use};
use crate::request::Tool;
use crate::text::ReplyShape;
use crate::text::reply::calls::is_name_letter;
use crate::text::reply::calls::xml::{END_KEY, Form, VALUE};
use crate::text::schema_types::types_of_property;

pub struct Parameter<'a> {
    pub name: &'a str,
    schema: &'a Value,
    is_required: bool,
}

/// Each schema is rewritten by itself, so that a fault in one cannot loosen another.
pub fn with_rewritten_tools(shape: &ReplyShape, steps: &Steps) -> Result<ReplyShape> {
    let mut shape = shape.clone();
    for tool in &mut shape.tools {
        let rewrite = |schema| schema::rewrite(schema, Use::of_tool(tool), steps);
        let rewritten = tool.parameters.as_ref().map(rewrite).transpose();
        tool.parameters = rewritten.with_context(|| tool.name.clone())?;
    }
    Ok(shape)
}

/// A custom tool's input, if it has a grammar.
pub fn input_grammar(lark: &mut Lark, tool: &Tool) -> Option<String> {
    let source = tool.grammar.as_ref()?;
    Some(lark.nest_once(&tool.name, || GrammarWithLexer::from_lark(source.clone())))
}

/// That input and its closer, as [`super::custom_input`] gives them to the matcher.
pub fn input(lark: &mut Lark, tool: &Tool) -> Option<String> {
    Some(format!("{1} {0} {1}", input_grammar(lark, tool)?, lark.hidden()))
}

pub fn json(lark: &mut Lark, tool: &Tool) -> String {
    if let Some(input) = input(lark, tool) {
        let key = literal(&format!(r#"{{"{}":"#, Tool::INPUT));
        return format!(r#"{key} " "? "\"" {input} "}}""#);
    }
    lark.nest_once(&tool.name, || {
        let mut schema = tool.parameters.clone().unwrap_or_else(|| json!({"properties": {}}));
        schema["type"] = "object".into();
        // The schema may allow other keys, but a function would not know what to do with them.
        if listed_parameters(&schema).is_some() {
            schema["additionalProperties"] = false.into();
        }
        json_schema(schema)
    })
}

/// A tag for each parameter.
pub fn xml(lark: &mut Lark, form: Form, tool: &Tool) -> String {
    let input = input(lark, tool);
    let line_end = if form == Form::Glm { r#""\n"?"# } else { r#""\n""# };
    let parameter = |it: &Parameter| {
        let types = types_of_property(tool.parameters.as_ref()?, it.name);
        let (name, is_string) = (it.name, types.may_be_string());
        let key = match form {
            Form::Qwen => literal(&format!("{name}>\n")),
            Form::Glm => {
                let [end_key, value] = [END_KEY, VALUE].map(|it| lark.marker(it));
                format!("{} {end_key} {line_end} {value}", literal(name))
            }
            Form::Dsml => literal(&format!(r#"{name}" string="{is_string}">"#)),
        };
        let (tag, end) = (lark.marker(form.tags().parameter), form.tags().end_parameter);
        let before_end = if form == Form::Qwen { line_end } else { "" };
        let ended = |value| format!("{value} {before_end} {} {line_end}", lark.marker(end));
        // Strings are unquoted, so only those with no rule, or a list of values, can be checked.
        let rest = match it.schema["enum"].as_array() {
            _ if input.is_some() => format!("{} {line_end}", input.as_ref()?),
            _ if !is_string => {
                let end = ended(String::new());
                lark.nest(json_schema(it.schema.clone())) + &end
            }
            _ if !types.is_only_string() || !has_only(it.schema, &["type", "enum"]) => return None,
            Some(values) if values.is_empty() => return None,
            Some(values) => ended(one_of(values.iter().filter_map(Value::as_str).map(literal))),
            None if form == Form::Qwen => lark.text_through_both(end, "\n"),
            None => format!("{} {line_end}", lark.text_through(end)),
        };
        Some(format!("({tag} {key} {rest}){}", if it.is_required { "" } else { "?" }))
    };
    let all = separable(tool.parameters.as_ref())
        .and_then(|all| all.iter().map(parameter).collect::<Option<Vec<_>>>());
    all.map_or_else(|| format!("{} {line_end}", json(lark, tool)), |all| all.join(" "))
}

/// Keyword arguments, as in `x=1, y="a"`.
pub fn keywords(lark: &mut Lark, tool: &Tool) -> String {
    if let Some(input) = input(lark, tool) {
        return format!("{} {input}", literal(&format!(r#"{}=""#, Tool::INPUT)));
    }
    let value = |lark: &mut Lark, schema: &Value| lark.nest(json_schema(schema.clone()));
    match separable(tool.parameters.as_ref()) {
        Some(parameters) => in_order(lark, parameters, "=", ", ", value),
        None => format!(r#""**" {}"#, json(lark, tool)),
    }
}

/// Each parameter that is given, as its name, `sign` and its value, with `comma` between them.
pub fn in_order(
    lark: &mut Lark,
    parameters: Vec<Parameter>,
    sign: &str,
    comma: &str,
    value: fn(&mut Lark, &Value) -> String,
) -> String {
    // The rules for the remaining parameters, both before and after the first one is written.
    let (mut as_first, mut as_later) = (literal(""), literal(""));
    for Parameter { name, schema, is_required } in parameters.into_iter().rev() {
        let (key, value) = (literal(&format!("{name}{sign}")), value(lark, schema));
        let given = lark.rule(&format!("{key} {value} {as_later}"));
        let or_skipped = |rest: &str| if is_required { String::new() } else { format!("| {rest}") };
        as_first = lark.rule(&format!("{given} {}", or_skipped(&as_first)));
        as_later = lark.rule(&format!("{} {given} {}", literal(comma), or_skipped(&as_later)));
    }
    as_first
}

/// The parameters, if they can be checked one by one.
pub fn separable(schema: Option<&Value>) -> Option<Vec<Parameter<'_>>> {
    let Some(schema) = schema else { return Some(Vec::new()) };
    let stands_alone = |it: &Parameter| {
        let is_name = !it.name.is_empty() && it.name.chars().all(is_name_letter);
        is_name && *it.schema != false && !it.schema.to_string().contains(r#""$ref""#)
    };
    listed_parameters(schema).filter(|all| all.iter().all(stands_alone))
}

/// Lists the parameters, or returns `None` if the schema says more than which parameters there are,
/// and which are required.
fn listed_parameters(schema: &Value) -> Option<Vec<Parameter<'_>>> {
    let keywords = ["type", "properties", "required", "additionalProperties", "$defs"];
    let properties = schema["properties"].as_object().filter(|_| has_only(schema, &keywords))?;
    let required = schema["required"].as_array().map_or(&[][..], |names| names);
    let is_listed = |name: &Value| name.as_str().is_some_and(|name| properties.contains_key(name));
    let wants_others = !matches!(schema["additionalProperties"], Value::Null | Value::Bool(false));
    let parameters = properties.iter().map(|(name, schema)| Parameter {
        name,
        schema,
        is_required: required.iter().any(|it| it == name),
    });
    (required.iter().all(is_listed) && !wants_others).then(|| parameters.collect())
}

pub fn has_only(schema: &Value, keywords: &[&str]) -> bool {
    let mut keys = schema.as_object().into_iter().flatten().map(|(key, _)| key.as_str());
    keys.all(|key| keywords.contains(&key))
}
