//! Restates a tool's schema for a template that fails on it.
//!
//! Some templates walk a schema and expect a simple `type` and a `description` in every parameter.
//! The rest of each parameter's schema goes into its description, so the model still sees it.

use serde_json::{Map, Value, json};

use crate::request::Tool;

const SCALARS: [&str; 4] = ["string", "integer", "number", "boolean"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Schemas {
    AsGiven,
    /// Only a scalar parameter has a `type`.
    Plain,
    /// The other parameters have the type `object`.
    PlainAndTyped,
}

pub fn restate(tool: &Tool, form: Schemas) -> Tool {
    if form == Schemas::AsGiven {
        return tool.clone();
    }
    let mut rest = tool.parameters.as_ref().and_then(Value::as_object).cloned().unwrap_or_default();
    let properties = rest.shift_remove("properties").and_then(|it| it.as_object().cloned());
    let properties: Map<_, _> =
        properties.into_iter().flatten().map(|(name, it)| (name, parameter(it, form))).collect();
    let required = rest.shift_remove("required").filter(Value::is_array).unwrap_or(json!([]));
    rest.retain(|key, _| !["type", "$schema"].contains(&key.as_str()));
    Tool {
        description: Some(describe(tool.description.as_deref().unwrap_or(""), rest)),
        parameters: Some(json!({"type": "object", "properties": properties, "required": required})),
        ..tool.clone()
    }
}

fn parameter(schema: Value, form: Schemas) -> Value {
    let mut rest = if let Value::Object(keywords) = schema { keywords } else { Map::new() };
    let description = rest.shift_remove("description").unwrap_or_default();
    let is_scalar = rest.get("type").is_some_and(|it| SCALARS.iter().any(|scalar| it == scalar));
    let kind = match is_scalar {
        true => rest.shift_remove("type"),
        false => (form == Schemas::PlainAndTyped).then(|| "object".into()),
    };
    let description = describe(description.as_str().unwrap_or(""), rest);
    kind.map(|kind| ("type", kind))
        .into_iter()
        .chain([("description", description.into())])
        .collect()
}

fn describe(description: &str, keywords: Map<String, Value>) -> String {
    if keywords.is_empty() {
        return description.into();
    }
    format!("{description} JSON schema: {}", Value::Object(keywords)).trim_start().into()
}
