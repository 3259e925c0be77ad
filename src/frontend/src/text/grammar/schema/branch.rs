//! What a schema allows, as far as its plain keywords show. Whatever is not understood here counts
//! as allowed, so two schemas are never taken to be disjoint when they are not.

use serde_json::Value;

use super::document::Document;
use super::pattern;
use crate::text::schema_types::{listed, type_of};

pub const TYPES: [&str; 6] = ["null", "boolean", "number", "string", "array", "object"];

/// Past these, further unions and references are not looked into.
const MAX_BRANCHES: usize = 256;
const MAX_DEPTH: usize = 12;

static NULL: Value = Value::Null;

/// Schemas that all apply to one value.
#[derive(Clone, Default)]
pub struct Branch<'a>(pub Vec<&'a Value>);

/// A bound on a number, and whether it is exclusive.
pub type Bound = (f64, bool);

impl<'a> Document<'a> {
    /// A value that matches all of `schemas` matches one of the branches.
    pub fn branches(&self, schemas: &[&'a Value]) -> Vec<Branch<'a>> {
        schemas.iter().fold(vec![Branch::default()], |all, schema| self.expand(all, schema, 0))
    }

    fn expand(&self, mut all: Vec<Branch<'a>>, schema: &'a Value, depth: usize) -> Vec<Branch<'a>> {
        if depth > MAX_DEPTH || !self.steps.allow(all.iter().map(|it| 1 + it.0.len()).sum()) {
            return all;
        }
        let nulls = if self.is_nullable(schema) { all.clone() } else { Vec::new() };
        let target = self.target(schema);
        all = target.into_iter().fold(all, |all, it| self.expand(all, it, depth + 1));
        if target.is_none() || !self.ignores_siblings() {
            all.iter_mut().for_each(|branch| branch.0.push(schema));
            all =
                listed(schema, "allOf").iter().fold(all, |all, it| self.expand(all, it, depth + 1));
            for union in ["anyOf", "oneOf"].into_iter().filter_map(|it| schema[it].as_array()) {
                if all.len() * union.len() <= MAX_BRANCHES {
                    all = union
                        .iter()
                        .flat_map(|it| self.expand(all.clone(), it, depth + 1))
                        .collect();
                }
            }
        }
        all.extend(nulls.into_iter().map(|branch| branch.with(&NULL)));
        all
    }

    /// The schemas that apply to one of an object's properties.
    pub fn property(&self, branch: &Branch<'a>, key: &str) -> Vec<&'a Value> {
        let mut schemas = Vec::new();
        for part in &branch.0 {
            let (named, mut is_additional) = (part["properties"].get(key), true);
            for (pattern, schema) in part["patternProperties"].as_object().into_iter().flatten() {
                let matches = self.matches(pattern, key);
                schemas.extend((matches == Some(true)).then_some(schema));
                is_additional &= matches == Some(false);
            }
            let additional = part.get("additionalProperties").filter(|_| is_additional);
            schemas.extend(named.or(additional).filter(|it| !it.is_null()));
        }
        schemas
    }

    fn matches(&self, pattern: &str, text: &str) -> Option<bool> {
        Some(pattern::compile(&self.steps.regexes(pattern).ok()?).ok()?.is_match(text))
    }

    pub fn may_allow(&self, branch: &Branch, value: &Value) -> bool {
        if !self.steps.allow(1) {
            return true;
        }
        let fits = |kind, count| branch.counts(kind).contains(&(count as u64));
        let is_listed = |values: Vec<&Value>| values.iter().any(|it| are_equal(it, value));
        branch.has_type(type_of(value))
            && branch.values().is_none_or(is_listed)
            && match value {
                Value::Number(number) => number.as_f64().is_none_or(|number| {
                    let is_within =
                        |(low, is_open): Bound, it: f64| it > low || it == low && !is_open;
                    is_within(branch.lower_bound(1.0), number)
                        && is_within(branch.lower_bound(-1.0), -number)
                        && (number.fract() == 0.0 || !branch.is_integer())
                }),
                Value::String(text) => {
                    fits("Length", text.chars().count())
                        && branch.patterns().all(|it| self.matches(it, text) != Some(false))
                }
                Value::Array(items) => fits("Items", items.len()),
                Value::Object(members) => branch.required().all(|key| members.contains_key(key)),
                _ => true,
            }
    }
}

impl<'a> Branch<'a> {
    pub fn with(mut self, schema: &'a Value) -> Self {
        self.0.push(schema);
        self
    }

    /// The values that it gives to a keyword.
    pub fn all(&self, keyword: &str) -> impl Iterator<Item = &'a Value> {
        self.0.iter().filter_map(move |part| part.get(keyword))
    }

    pub fn has_type(&self, name: &str) -> bool {
        let is_named =
            |it: &Value| it == name || it == "any" || it == "integer" && name == "number";
        let allows = |part: &&Value| match listed(part, "type") {
            _ if std::ptr::eq(*part, &NULL) => name == "null",
            [] | [Value::Null] => **part != false,
            names => names.iter().any(is_named),
        };
        self.0.iter().all(allows)
            && self.values().is_none_or(|values| values.iter().any(|it| type_of(it) == name))
    }

    pub fn is_integer(&self) -> bool {
        let has = |part: &Value, name: &str| listed(part, "type").iter().any(|it| it == name);
        self.0.iter().any(|part| has(part, "integer") && !has(part, "number"))
    }

    /// The shortest of its lists of values, if it has any.
    pub fn values(&self) -> Option<Vec<&'a Value>> {
        let lists = self.all("enum").filter_map(Value::as_array).map(Vec::as_slice);
        let shortest =
            lists.chain(self.all("const").map(std::slice::from_ref)).min_by_key(|it| it.len());
        shortest.map(Vec::from_iter)
    }

    pub fn required(&self) -> impl Iterator<Item = &'a str> {
        self.all("required").filter_map(Value::as_array).flatten().filter_map(Value::as_str)
    }

    pub fn keys(&self) -> impl Iterator<Item = &'a str> {
        self.all("properties").filter_map(Value::as_object).flatten().map(|(key, _)| key.as_str())
    }

    pub fn patterns(&self) -> impl Iterator<Item = &'a str> {
        self.all("pattern").filter_map(Value::as_str)
    }

    pub fn first_item(&self) -> Vec<&'a Value> {
        let first = |part: &&'a Value| {
            listed(part, "prefixItems").first().or(listed(part, "items").first())
        };
        self.0.iter().filter_map(first).filter(|it| !it.is_null()).collect()
    }

    /// The range between `minLength` and `maxLength`, or the like for `Items` and `Properties`.
    pub fn counts(&self, kind: &str) -> std::ops::RangeInclusive<u64> {
        let [min, max] = ["min", "max"].map(|it| format!("{it}{kind}"));
        let least = self.all(&min).filter_map(Value::as_u64).max();
        least.unwrap_or(0)..=self.all(&max).filter_map(Value::as_u64).min().unwrap_or(u64::MAX)
    }

    /// With a `sign` of -1, this is the upper bound negated.
    pub fn lower_bound(&self, sign: f64) -> Bound {
        let [closed, open] = bound_keywords(sign);
        let bounds = self.0.iter().flat_map(|part| {
            [(&part[closed], part[open] == true), (&part[open], true)]
                .map(|(bound, is_open)| Some((bound.as_f64()? * sign, is_open)))
        });
        bounds.flatten().fold((f64::NEG_INFINITY, false), |a, b| if b > a { b } else { a })
    }
}

pub fn bound_keywords(sign: f64) -> [&'static str; 2] {
    if sign > 0.0 { ["minimum", "exclusiveMinimum"] } else { ["maximum", "exclusiveMaximum"] }
}

/// To a schema, 1 and 1.0 are equal.
pub fn are_equal(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| are_equal(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len()
                && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| are_equal(a, b)))
        }
        _ => a == b,
    }
}
