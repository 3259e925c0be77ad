//! Which JSON types a tool's schema allows, for a syntax that does not quote its strings.

use std::collections::BTreeSet;

use serde_json::Value;

/// References may loop, so no more subschemas than this are visited.
const MAX_VISITS: usize = 64;

/// The allowed types, empty if the schema does not say. Integers count as numbers.
#[derive(Default)]
pub struct Types(BTreeSet<&'static str>);

pub fn types_of_property(schema: &Value, key: &str) -> Types {
    const NAMES: [&str; 6] = ["null", "boolean", "number", "string", "array", "object"];
    let mut types = BTreeSet::new();
    let mut pending = vec![&schema["properties"][key]];
    for _ in 0..MAX_VISITS {
        let Some(part) = pending.pop() else { return Types(types) };
        let listed = |keyword| match part.get(keyword) {
            Some(Value::Array(items)) => items,
            other => other.map_or(&[][..], std::slice::from_ref),
        };
        let named = listed("type").iter().filter_map(Value::as_str);
        let named = named.map(|name| if name == "integer" { "number" } else { name });
        types.extend(named.filter_map(|name| NAMES.into_iter().find(|&known| known == name)));
        types.extend(listed("enum").iter().chain(part.get("const")).map(type_of));
        pending.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(listed));
        pending.extend(part["$ref"].as_str().and_then(|it| schema.pointer(it.strip_prefix('#')?)));
    }
    Types::default()
}

impl Types {
    pub fn is_only_string(&self) -> bool {
        self.0.iter().eq(&["string"])
    }

    pub fn may_be_string(&self) -> bool {
        self.0.is_empty() || self.0.contains("string")
    }

    /// Whether unquoted text that parses as `value` should be read as that value, and not as a
    /// string.
    pub fn allow_unquoted(&self, value: &Value) -> bool {
        !value.is_string() && (self.0.is_empty() || self.0.contains(type_of(value)))
    }
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
