//! A call's arguments in Gemma's notation. A value that cannot be checked in it is written as JSON.

use serde_json::{Value, json};

use super::arguments::{self, has_only, in_order, separable};
use super::format::json_schema;
use super::lark::{Lark, literal, one_of};
use crate::request::Tool;
use crate::text::reply::calls::gemma::QUOTE;
use crate::text::schema_types::listed;

pub fn arguments(lark: &mut Lark, tool: &Tool) -> String {
    if let Some(input) = arguments::input(lark, tool) {
        let key = literal(&format!("{{{}:", Tool::INPUT));
        return format!(r#"{key} {} {input} "}}""#, lark.marker(QUOTE));
    }
    object(lark, tool.parameters.as_ref()).unwrap_or_else(|| arguments::json(lark, tool))
}

/// The template shows the model sorted keys, in its tools and in its past calls.
fn object(lark: &mut Lark, schema: Option<&Value>) -> Option<String> {
    let mut parameters =
        separable(schema).filter(|all| all.iter().all(|it| !it.name.contains(':')))?;
    parameters.sort_by_cached_key(|it| it.name.to_lowercase());
    Some(format!(r#""{{" {} "}}""#, in_order(lark, parameters, ":", ",", value)))
}

fn value(lark: &mut Lark, schema: &Value) -> String {
    in_notation(lark, schema).unwrap_or_else(|| lark.nest(json_schema(schema.clone())))
}

fn in_notation(lark: &mut Lark, schema: &Value) -> Option<String> {
    let (quote, types) = (lark.marker(QUOTE), listed(schema, "type"));
    if let Some(options) = schema["anyOf"].as_array().filter(|_| has_only(schema, &["anyOf"])) {
        return Some(one_of(options.iter().map(|option| value(lark, option))));
    }
    if types.len() > 1 && has_only(schema, &["type"]) {
        return Some(one_of(types.iter().map(|it| value(lark, &json!({"type": it})))));
    }
    match schema["type"].as_str()? {
        "string" if has_only(schema, &["type"]) => {
            Some(format!("{quote} {}", lark.text_through(QUOTE)))
        }
        "string" if has_only(schema, &["type", "enum"]) => {
            let texts = listed(schema, "enum").iter().filter_map(Value::as_str);
            let texts = Vec::from_iter(texts.filter(|it| !it.contains(QUOTE)).map(literal));
            (!texts.is_empty()).then(|| format!("{quote} {} {quote}", one_of(texts)))
        }
        "array" if has_only(schema, &["type", "items"]) && schema["items"].is_object() => {
            let item = value(lark, &schema["items"]);
            let item = lark.rule(&item);
            Some(format!(r#""[" ({item} ("," {item})*)? "]""#))
        }
        "object" if !schema["properties"].as_object()?.is_empty() => object(lark, Some(schema)),
        _ => None,
    }
}
