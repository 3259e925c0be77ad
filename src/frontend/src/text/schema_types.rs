//! Which JSON types a tool's schema allows, for a syntax that does not quote its strings.

use std::collections::{BTreeSet, HashSet};

use serde_json::Value;

/// The allowed types, empty if the schema does not say. Integers count as numbers.
#[derive(Clone, Default)]
pub struct Types(BTreeSet<&'static str>);

pub fn types_of_property(schema: &Value, key: &str) -> Types {
    const NAMES: [&str; 6] = ["null", "boolean", "number", "string", "array", "object"];
    let branches = parts(schema, vec![schema]);
    let mut schemas = Vec::from_iter(branches.iter().filter_map(|it| it["properties"].get(key)));
    if schemas.is_empty() {
        let by_pattern = branches.iter().filter_map(|it| it["patternProperties"].as_object());
        schemas.extend(by_pattern.flat_map(|patterns| patterns.values()));
        schemas.extend(branches.iter().map(|it| &it["additionalProperties"]));
    }
    let mut types = BTreeSet::new();
    for part in parts(schema, schemas) {
        let named = listed(part, "type").iter().filter_map(Value::as_str);
        let named = named.map(|name| if name == "integer" { "number" } else { name });
        types.extend(named.filter_map(|name| NAMES.into_iter().find(|&known| known == name)));
        types.extend(listed(part, "enum").iter().chain(part.get("const")).map(type_of));
        types.extend((part["nullable"] == true).then_some("null"));
    }
    Types(types)
}

/// Whether the schema lists this property, or lists none.
pub fn may_have_property(schema: &Value, key: &str) -> bool {
    let branches = parts(schema, vec![schema]);
    let lists = Vec::from_iter(branches.iter().filter_map(|it| it["properties"].as_object()));
    lists.is_empty() || lists.iter().any(|properties| properties.contains_key(key))
}

/// The schemas, and those that they refer to or combine.
pub fn parts<'a>(root: &'a Value, mut pending: Vec<&'a Value>) -> Vec<&'a Value> {
    let (mut parts, mut seen) = (Vec::new(), HashSet::new());
    while let Some(part) = pending.pop() {
        // References may loop.
        if !seen.insert(std::ptr::from_ref(part)) {
            continue;
        }
        parts.push(part);
        let combined = ["anyOf", "oneOf", "allOf", "then", "else"].map(|it| listed(part, it));
        pending.extend(combined.into_iter().flatten());
        pending.extend(part["$ref"].as_str().and_then(|it| root.pointer(it.strip_prefix('#')?)));
    }
    parts
}

/// The value of a keyword that may be one item or a list.
pub fn listed<'a>(schema: &'a Value, keyword: &str) -> &'a [Value] {
    match schema.get(keyword) {
        Some(Value::Array(items)) => items,
        other => other.map_or(&[], std::slice::from_ref),
    }
}

impl Types {
    pub fn string() -> Self {
        Self(["string"].into())
    }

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

pub fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
