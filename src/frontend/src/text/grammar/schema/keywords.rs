//! What each keyword of a schema becomes.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::branch::{Branch, TYPES};
use super::steps::{key_size, size};
use super::{Rewriter, UNIQUE, Use, any_of, formats, with_keyword};
use crate::text::schema_types::listed;

/// llguidance keeps numbers as f64, which skips whole numbers beyond this.
const LARGEST_EXACT: i64 = (1 << 53) - 1;

/// Generators write a type's largest value for "no limit". No reply is this long.
const LARGEST_COUNT: u64 = 1 << 24;

const MAX_CONTAINED: u64 = 64;

/// What one keyword becomes.
pub enum Rewritten {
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
    pub(super) fn keyword(
        &mut self,
        node: &'a Value,
        keyword: &str,
        value: &'a Value,
    ) -> Result<Rewritten> {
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

/// Generators give a 64-bit integer its type's bounds. Tighter ones still give valid replies.
fn bound(value: &Value, sign: i64) -> Result<Value> {
    let is_wide = value.as_f64().context("must be a number")? * sign as f64 > LARGEST_EXACT as f64;
    Ok(if is_wide { (sign * LARGEST_EXACT).into() } else { value.clone() })
}

fn count(value: &Value) -> Result<u64> {
    let count = value.as_f64().filter(|it| *it >= 0.0 && it.fract() == 0.0);
    Ok(LARGEST_COUNT.min(count.context("must be a whole number")? as u64))
}
