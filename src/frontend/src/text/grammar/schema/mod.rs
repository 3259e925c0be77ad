//! Rewrites a user's JSON schema, of any draft, in the keywords that llguidance enforces.
//!
//! Whatever matches the result matches the original. The reverse holds too, except where a keyword
//! can only be enforced by a stricter one.

mod branch;
mod complement;
mod definitions;
mod document;
mod exclusion;
mod fault;
mod formats;
mod objects;
mod pattern;
mod steps;

use anyhow::{Context, Result, bail, ensure};
pub use branch::are_equal;
use branch::{Branch, TYPES};
use definitions::Definitions;
use document::Document;
pub use fault::locate;
use serde_json::{Map, Value, json};
pub use steps::Steps;
use steps::{OBJECT, key_size, size};

use crate::request::Tool;
use crate::text::schema_types::{listed, type_of};

/// Marks an array whose items must differ. llguidance ignores it, and the matcher enforces it.
pub const UNIQUE: &str = "x-unique-items";

/// llguidance keeps numbers as f64, which skips whole numbers beyond this.
const LARGEST_EXACT: i64 = (1 << 53) - 1;

/// Generators write a type's largest value for "no limit". No reply is this long.
const LARGEST_COUNT: u64 = 1 << 24;

const MAX_CONTAINED: u64 = 64;
const MAX_LOGGED: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use<'a> {
    Format,
    StrictTool,
    /// A keyword that cannot be enforced is skipped, and logged with this name.
    Tool(&'a str),
}

impl<'a> Use<'a> {
    pub fn of_tool(tool: &'a Tool) -> Self {
        if tool.strict { Self::StrictTool } else { Self::Tool(&tool.name) }
    }
}

/// A keyword that cannot be enforced.
#[derive(Debug, thiserror::Error)]
#[error("{path}: {reason}")]
struct Refusal {
    path: String,
    reason: String,
}

/// The result is an object.
pub fn rewrite(schema: &Value, purpose: Use, steps: &Steps) -> Result<Value> {
    ensure!(schema.is_object() || schema.is_boolean(), "the schema must be an object");
    let mut root = Rewriter::new(schema, purpose, steps).standalone(schema)?;
    ensure!(root != false, "$: no value matches the schema");
    if let Some(options) = schema.get("x-guidance") {
        root["x-guidance"] = options.clone();
    }
    Ok(root)
}

struct Rewriter<'a> {
    document: Document<'a>,
    definitions: Definitions,
    purpose: Use<'a>,
    steps: &'a Steps<'a>,
    skipped: usize,
}

/// What one keyword becomes.
enum Rewritten {
    /// It stays in its schema, with this name.
    Keyword(&'static str, Value),
    Same(Value),
    /// A schema that the user combined with this one. It may list properties, so it keeps its place.
    Part(Value),
    /// A further schema, which must not change the order of the properties.
    Condition(Value),
    Nothing,
}

impl<'a> Rewriter<'a> {
    fn new(root: &'a Value, purpose: Use<'a>, steps: &'a Steps<'a>) -> Self {
        let (document, definitions) = (Document::new(root, steps), Definitions::default());
        Self { document, definitions, purpose, steps, skipped: 0 }
    }

    /// Any schema of the document, with the definitions that it needs.
    fn standalone(&mut self, node: &'a Value) -> Result<Value> {
        let (schema, definitions) = (self.schema(node), std::mem::take(&mut self.definitions));
        let mut root = match schema? {
            Value::Bool(true) => json!({}),
            Value::Bool(false) => return Ok(false.into()),
            root => root,
        };
        let definitions = definitions.finish(self.steps);
        self.steps.spend(0).context("$")?;
        let definitions = definitions.context("$: its references are too tangled to follow")?;
        if !definitions.is_empty() {
            root["$defs"] = definitions.into_iter().collect();
        }
        Ok(root)
    }

    fn schema(&mut self, node: &'a Value) -> Result<Value> {
        if let Err(error) = self.steps.spend(OBJECT) {
            self.refuse(node, "", error)?;
        }
        let Some(keywords) = node.as_object() else {
            if !node.is_boolean() {
                self.refuse(node, "", anyhow::anyhow!("a schema must be an object"))?;
            }
            return Ok((*node != false).into());
        };
        let (mut own, mut place) = (Map::new(), 0);
        let (mut parts, mut conditions) = (Vec::new(), Vec::new());
        for (keyword, value) in keywords.iter().filter(|(key, it)| !it.is_null() || *key == "const")
        {
            match self
                .steps
                .spend(key_size(keyword))
                .and_then(|()| self.keyword(node, keyword, value))
            {
                Ok(Rewritten::Keyword(name, value)) => _ = own.insert(name.into(), value),
                Ok(Rewritten::Same(value)) => _ = own.insert(keyword.clone(), value),
                Ok(Rewritten::Part(part)) => parts.push(part),
                Ok(Rewritten::Condition(condition)) => conditions.push(condition),
                Ok(Rewritten::Nothing) => {}
                Err(error) => {
                    self.refuse(node, keyword, error)?;
                    // Keys that the skipped patterns allow would otherwise count as additional.
                    if keyword == "patternProperties" {
                        own.insert(keyword.clone(), json!({"": true}));
                    }
                }
            }
            if keyword == "properties" {
                place = parts.len();
            }
        }
        // llguidance applies these where they stand, and would split the keywords around them.
        for keyword in ["enum", "const"] {
            if let Some(value) = own.shift_remove(keyword) {
                own.insert(keyword.into(), value);
            }
        }
        parts.insert(place, if own.is_empty() { true.into() } else { own.into() });
        parts.append(&mut conditions);
        let schema = self.definitions.all_of(parts);
        let null = self.document.is_nullable(node).then(|| json!({"type": "null"}));
        Ok(any_of([schema].into_iter().chain(null).collect()))
    }

    fn refuse(&mut self, node: &Value, keyword: &str, error: anyhow::Error) -> Result<()> {
        let path = || self.document.path(node, keyword);
        match self.purpose {
            Use::Tool(tool) if self.steps.allow(0) => {
                if self.skipped < MAX_LOGGED {
                    let (path, reason) = (path(), error.to_string());
                    tracing::warn!(
                        ?tool,
                        ?path,
                        ?reason,
                        "a tool's schema keyword is not enforced"
                    );
                }
                self.skipped += 1;
                Ok(())
            }
            _ if error.is::<Refusal>() => Err(error),
            _ => Err(Refusal { path: path(), reason: error.to_string() }.into()),
        }
    }

    fn keyword(&mut self, node: &'a Value, keyword: &str, value: &'a Value) -> Result<Rewritten> {
        use Rewritten::{Condition, Keyword, Nothing, Part, Same};
        let text = || value.as_str().context("must be a string");
        let has = |other: &str| !node[other].is_null();
        let applies_to = |name| Branch(vec![node]).has_type(name);
        let steps = self.steps;
        let is_tuple = node["items"].is_array();
        Ok(match keyword {
            "type" if listed(node, keyword).iter().any(|it| it == "any") => Nothing,
            "type" => {
                let is_known = |it: &Value| it == "integer" || TYPES.iter().any(|name| it == name);
                ensure!(listed(node, keyword).iter().all(is_known), "{value} is not a type");
                Same(steps.keep(value.clone())?)
            }
            "enum" | "const" => {
                ensure!(keyword == "const" || value.is_array(), "must be a list");
                let mut whole =
                    listed(node, keyword).iter().filter_map(|it| it.as_number()?.as_i128());
                ensure!(
                    whole.all(|it| it.abs() <= LARGEST_EXACT.into()),
                    "a whole number is beyond {LARGEST_EXACT}"
                );
                Same(steps.keep(value.clone())?)
            }
            "$ref" => Part(
                self.reference(node)
                    .with_context(|| format!("{value} is not in this schema"))??,
            ),
            "allOf" => {
                let parts = self.schemas(value)?;
                Part(self.definitions.all_of(parts))
            }
            "anyOf" => Part(any_of(self.schemas(value)?)),
            "oneOf" => Part(self.one_of(node, value)?),
            "not" => Condition(self.without(node, value)?),
            "if" if has("then") || has("else") => Condition(self.conditional(node, value)?),
            // Pydantic needs the tag in its input, even where the tag has a default.
            "discriminator"
                if value["propertyName"].is_string() && (has("oneOf") || has("anyOf")) =>
            {
                Condition(steps.keep(json!({"required": [value["propertyName"]]}))?)
            }
            "$dynamicRef" | "$recursiveRef" => bail!("it is not supported"),

            "exclusiveMinimum" | "exclusiveMaximum" if value.is_boolean() => {
                Same(steps.keep(value.clone())?)
            }
            "minimum" | "exclusiveMinimum" if applies_to("number") => Same(bound(value, -1)?),
            "maximum" | "exclusiveMaximum" if applies_to("number") => Same(bound(value, 1)?),
            "multipleOf" if applies_to("number") => {
                ensure!(value.as_f64().is_some_and(|it| it > 0.0), "must be a positive number");
                Same(steps.keep(value.clone())?)
            }

            "minLength" | "maxLength" if applies_to("string") => Same(count(value)?.into()),
            "pattern" if applies_to("string") => {
                let regexes =
                    self.steps.regexes(text()?)?.into_iter().map(|it| json!({"pattern": it}));
                Condition(self.definitions.all_of(regexes.collect()))
            }
            "format" if applies_to("string") => {
                let requirement = value.as_str().and_then(formats::requirement);
                requirement.map(|it| steps.keep(it)).transpose()?.map_or(Nothing, Condition)
            }

            "minItems" | "maxItems" if applies_to("array") => Same(count(value)?.into()),
            "items" | "prefixItems" if value.is_array() => {
                Keyword("prefixItems", self.schemas(value)?.into())
            }
            "items" if applies_to("array") => Same(self.schema(value)?),
            "additionalItems" if is_tuple => Keyword("items", self.schema(value)?),
            "unevaluatedItems"
                if !has(if is_tuple { "additionalItems" } else { "items" })
                    && applies_to("array") =>
            {
                Keyword("items", self.schema(value)?)
            }
            "uniqueItems" if *value == true && applies_to("array") => {
                if node["maxItems"].as_u64().is_some_and(|most| most < 2) {
                    return Ok(Nothing);
                }
                ensure!(self.purpose == Use::Format, "it cannot be enforced in a tool call");
                Keyword(UNIQUE, true.into())
            }
            "contains" if applies_to("array") => {
                let least = node.get("minContains").map_or(Ok(1), count)?;
                ensure!(
                    !has("maxContains") && least <= MAX_CONTAINED,
                    "its count cannot be enforced"
                );
                let item = self.schema(value)?;
                self.steps.spend(least as usize * size(&item))?;
                let mut schema = with_keyword("prefixItems", vec![item; least as usize]);
                schema["minItems"] = least.into();
                Condition(schema)
            }

            _ if !applies_to("object") => Nothing,
            "properties" => {
                let properties = value.as_object().context("must be an object")?.iter();
                steps.spend(properties.clone().map(|(key, _)| key_size(key)).sum())?;
                Same(
                    properties
                        .map(|(key, it)| Ok((key, self.schema(it)?)))
                        .collect::<Result<_>>()?,
                )
            }
            "required" if !value.is_boolean() => {
                ensure!(
                    value.as_array().is_some_and(|it| it.iter().all(Value::is_string)),
                    "must be a list of names"
                );
                Same(steps.keep(value.clone())?)
            }
            "additionalProperties" => Same(self.schema(value)?),
            "patternProperties" => Same(self.pattern_properties(value)?),
            "propertyNames" => Condition(self.property_names(value)?),
            "minProperties" | "maxProperties" => {
                Condition(self.key_count(node, keyword, count(value)?)?)
            }
            "dependencies" | "dependentRequired" | "dependentSchemas" => {
                Condition(self.dependencies(node, value)?)
            }
            "unevaluatedProperties" => Condition(self.unevaluated_properties(node, value)?),
            _ => Nothing,
        })
    }

    fn schemas(&mut self, list: &'a Value) -> Result<Vec<Value>> {
        list.as_array().context("must be a list")?.iter().map(|it| self.schema(it)).collect()
    }

    fn reference(&mut self, node: &'a Value) -> Option<Result<Value>> {
        let target = self.document.target(node)?;
        if self.definitions.reference(target).is_none() {
            let index = self.definitions.begin(target);
            match self.schema(target) {
                Ok(body) => self.definitions.end(index, body),
                Err(error) => return Some(Err(error)),
            }
        }
        self.definitions.reference(target).map(Ok)
    }

    fn one_of(&mut self, node: &'a Value, list: &'a Value) -> Result<Value> {
        let (schemas, document) = (self.schemas(list)?, &self.document);
        let branches =
            Vec::from_iter(listed(node, "oneOf").iter().map(|it| document.branches(&[it])));
        let mut options = Vec::new();
        for (index, schema) in schemas.into_iter().enumerate() {
            let own = Vec::from_iter(branches[index].iter().map(|it| it.clone().with(node)));
            let mut parts = vec![schema];
            for (other, theirs) in branches.iter().enumerate().filter(|&(other, _)| other != index)
            {
                self.steps.spend(1)?;
                match self.document.exclude(&own, theirs) {
                    Some(conditions) => parts.extend(conditions),
                    None => {
                        self.steps.spend(0)?;
                        let error =
                            anyhow::anyhow!("branches {index} and {other} cannot be told apart");
                        self.refuse(node, "oneOf", error)?;
                    }
                }
            }
            parts.dedup();
            options.push(self.definitions.all_of(parts));
        }
        Ok(any_of(options))
    }

    /// The conditions under which a value of `node` does not match `other`.
    fn without(&mut self, node: &'a Value, other: &'a Value) -> Result<Value> {
        let conditions =
            self.document.exclude(&[Branch(vec![node])], &self.document.branches(&[other]));
        self.steps.spend(0)?;
        Ok(self.definitions.all_of(conditions.context("its schema cannot be negated")?))
    }

    fn conditional(&mut self, node: &'a Value, condition: &'a Value) -> Result<Value> {
        let tests = [(self.schema(condition)?, "then"), (self.without(node, condition)?, "else")];
        let mut options = Vec::new();
        for (test, keyword) in tests {
            let consequence = node.get(keyword).map_or(Ok(true.into()), |it| self.schema(it))?;
            options.push(self.definitions.all_of(vec![test, consequence]));
        }
        Ok(any_of(options))
    }
}

fn any_of(mut options: Vec<Value>) -> Value {
    options.retain(|option| *option != false);
    if options.len() < 2 {
        options.pop().unwrap_or(false.into())
    } else {
        with_keyword("anyOf", options)
    }
}

/// Moves the schemas into a new one, where `json!` would copy them.
fn with_keyword(keyword: &str, schemas: Vec<Value>) -> Value {
    Value::from_iter([(keyword, schemas)])
}

/// Generators give a 64-bit integer its type's bounds. Tighter ones still give valid replies.
fn bound(value: &Value, sign: i64) -> Result<Value> {
    let is_wide = value.as_f64().context("must be a number")? * sign as f64 > LARGEST_EXACT as f64;
    Ok(if is_wide { (sign * LARGEST_EXACT).into() } else { value.clone() })
}

fn count(value: &Value) -> Result<u64> {
    let count = value.as_f64().filter(|it| *it >= 0.0 && it.fract() == 0.0);
    Ok(LARGEST_COUNT.min(count.context("must be a whole number")? as u64))
}
