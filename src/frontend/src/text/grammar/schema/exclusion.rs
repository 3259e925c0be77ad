//! Keeps a value from matching a schema, which is what `oneOf`, `not` and `if` need.
//!
//! A grammar cannot say "anything but". So this looks for a simple difference between the two
//! schemas, such as a tag or a required key, and requires it. That may rule out some valid values.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::branch::{Branch, TYPES, bound_keywords};
use super::complement::complement;
use super::document::Document;
use super::steps::{OBJECT, size};
use super::{pattern, with_keyword};
use crate::text::schema_types::type_of;

/// How deep into properties and items a difference is sought.
const MAX_DEPTH: usize = 4;

/// Further schemas for the value to match. None are needed if the two are disjoint, and `false` is
/// among them if no value is left.
pub type Conditions = Vec<Value>;

fn impossible() -> Option<Conditions> {
    Some(vec![false.into()])
}

fn is_possible(conditions: &Conditions) -> bool {
    !conditions.contains(&Value::Bool(false))
}

impl<'a> Document<'a> {
    /// Returns `None` if no difference is found.
    pub fn exclude(&self, own: &[Branch<'a>], others: &[Branch<'a>]) -> Option<Conditions> {
        self.exclude_at(own, others, 0)
    }

    fn exclude_at(
        &self,
        own: &[Branch<'a>],
        others: &[Branch<'a>],
        depth: usize,
    ) -> Option<Conditions> {
        let mut conditions = Vec::new();
        for (a, b) in own.iter().flat_map(|a| others.iter().map(move |b| (a, b))) {
            let [own_values, other_values] =
                [a, b].map(|it| it.values().map_or(1, |it| it.len().max(1)));
            if depth > MAX_DEPTH
                || !self.steps.allow(a.0.len() + b.0.len() + own_values * other_values)
            {
                return None;
            }
            for condition in self.separate(a, b, depth)? {
                self.steps.spend(conditions.len() + size(&condition)).ok()?;
                if !conditions.contains(&condition) {
                    conditions.push(condition);
                }
            }
        }
        Some(conditions)
    }

    fn separate(&self, a: &Branch<'a>, b: &Branch<'a>, depth: usize) -> Option<Conditions> {
        if let Some(values) = a.values() {
            let left = Vec::from_iter(values.iter().filter(|value| !self.may_allow(b, value)));
            return match left.len() {
                all if all == values.len() => Some(Vec::new()),
                0 => impossible(),
                _ => Some(vec![json!({"enum": left})]),
            };
        }
        let (mut conditions, mut types) = (Vec::new(), Vec::from(TYPES));
        for name in TYPES.into_iter().filter(|name| a.has_type(name) && b.has_type(name)) {
            let found = match (b.values(), name) {
                (Some(values), _) => self.avoid_values(a, name, values),
                (_, "object") => self.separate_objects(a, b, depth),
                (_, "array") => self.separate_arrays(a, b, depth),
                (_, "string") => self.separate_strings(a, b),
                (_, "number") => separate_numbers(a, b),
                _ => impossible(),
            };
            match found {
                Some(found) if is_possible(&found) => conditions.extend(found),
                None if a.all("type").next().is_some() => return None,
                _ => types.retain(|&it| it != name),
            }
        }
        if types.len() < TYPES.len() {
            let has_any = types.iter().any(|name| a.has_type(name));
            conditions.push(if has_any { json!({"type": types}) } else { false.into() });
        }
        Some(conditions)
    }

    fn avoid_values(&self, a: &Branch, name: &str, mut values: Vec<&Value>) -> Option<Conditions> {
        values.retain(|it| type_of(it) == name && self.may_allow(a, it));
        match (name, &values[..]) {
            (_, []) => Some(Vec::new()),
            ("boolean", [Value::Bool(value)]) => {
                let others = Vec::from_iter(TYPES.into_iter().filter(|&it| it != name));
                Some(vec![json!({"anyOf": [{"const": !value}, {"type": others}]})])
            }
            ("null" | "boolean", _) => impossible(),
            ("string", _) => {
                let texts = values.iter().filter_map(|it| it.as_str()).map(pattern::escape);
                self.avoid_regex(&format!("^(?:{})$", Vec::from_iter(texts).join("|")))
            }
            ("number", _) => {
                self.steps.spend(values.len() * 2 * OBJECT).ok()?;
                let mut cuts = Vec::from_iter(values.iter().filter_map(|it| it.as_f64()));
                cuts.sort_by(f64::total_cmp);
                let between = cuts
                    .windows(2)
                    .map(|it| json!({"exclusiveMinimum": it[0], "exclusiveMaximum": it[1]}));
                let ends = [
                    json!({"exclusiveMaximum": cuts[0]}),
                    json!({"exclusiveMinimum": cuts.last()}),
                ];
                Some(vec![json!({"anyOf": Vec::from_iter(between.chain(ends))})])
            }
            _ => None,
        }
    }

    fn avoid_regex(&self, regex: &str) -> Option<Conditions> {
        self.steps.spend(pattern::cost(regex)).ok()?;
        let regex = complement(regex, self.steps).ok()?;
        Some(vec![json!({"pattern": regex})])
    }

    fn separate_strings(&self, a: &Branch, b: &Branch) -> Option<Conditions> {
        let by_length = separate_counts(a, b, "Length");
        if by_length.as_ref().is_some_and(Vec::is_empty) {
            return by_length;
        }
        let regexes = |it: &Branch| {
            Vec::from_iter(it.patterns().filter_map(|it| self.steps.regexes(it).ok()).flatten())
        };
        let (own, others) = (regexes(a), regexes(b));
        if !others.is_empty()
            && pattern::compile(&[own, others.clone()].concat())
                .is_ok_and(|mut it| it.always_empty())
        {
            return Some(Vec::new());
        }
        let is_unrestricted = b.patterns().next().is_none() && b.all("format").next().is_none();
        let by_pattern = others.iter().find_map(|regex| self.avoid_regex(regex));
        by_pattern.or(by_length).or(impossible().filter(|_| is_unrestricted))
    }

    fn separate_arrays(&self, a: &Branch<'a>, b: &Branch<'a>, depth: usize) -> Option<Conditions> {
        let by_length = separate_counts(a, b, "Items");
        if by_length.as_ref().is_some_and(Vec::is_empty) {
            return by_length;
        }
        let [own, others] = [a, b].map(|it| self.branches(&it.first_item()));
        match self.exclude_at(&own, &others, depth + 1) {
            Some(found)
                if found.is_empty() && [a, b].iter().any(|it| !it.counts("Items").contains(&0)) =>
            {
                Some(found)
            }
            Some(found) if is_possible(&found) => {
                Some(vec![json!({"minItems": 1, "prefixItems": [all_of(found)]})])
            }
            found => by_length.or(found),
        }
    }

    fn separate_objects(&self, a: &Branch<'a>, b: &Branch<'a>, depth: usize) -> Option<Conditions> {
        let [own_required, other_required] =
            [a, b].map(|it| HashSet::<_>::from_iter(it.required()));
        let (own_keys, mut seen) = (HashSet::<_>::from_iter(a.keys()), HashSet::new());
        let keys = a.required().chain(b.required()).chain(a.keys()).chain(b.keys());
        // Each way to tell the two apart, ranked by how little it takes from what the schema means.
        let (mut ways, mut is_understood) = (Vec::new(), true);
        for key in keys.filter(|&key| seen.insert(key)) {
            let (is_required, is_own) = (own_required.contains(key), own_keys.contains(key));
            let [own, others] = [a, b].map(|it| self.branches(&self.property(it, key)));
            let is_forbidden = !own.iter().any(|it| TYPES.iter().any(|name| it.has_type(name)));
            if !self.steps.allow(4) {
                return None;
            }
            if other_required.contains(key) && !is_required {
                ways.push((if is_own { 4 } else { 2 }, json!({"properties": {key: false}})));
            }
            let found = self.exclude_at(&own, &others, depth + 1);
            is_understood &= found.is_some();
            let Some(found) = found.filter(is_possible) else { continue };
            if found.is_empty() && (is_required || other_required.contains(key)) {
                return Some(found);
            }
            let is_tag = [&own, &others].iter().all(|it| it.iter().all(|it| it.values().is_some()));
            let rank = match found.is_empty() {
                _ if is_forbidden => continue,
                true if is_tag => 1,
                true => 5,
                false if is_required || other_required.contains(key) => 3,
                false => 6 + usize::from(!is_own),
            };
            let mut way = json!({});
            if !found.is_empty() {
                way["properties"] = json!({key: all_of(found)});
            }
            if !is_required && !other_required.contains(key) {
                way["required"] = json!([key]);
            }
            ways.push((rank, way));
        }
        let best = ways.into_iter().min_by_key(|(rank, _)| *rank).map(|(_, way)| vec![way]);
        best.or_else(|| self.separate_by_other_keys(a, b, depth, is_understood))
    }

    /// For objects that no listed key tells apart.
    fn separate_by_other_keys(
        &self,
        a: &Branch<'a>,
        b: &Branch<'a>,
        depth: usize,
        is_understood: bool,
    ) -> Option<Conditions> {
        const HARD: [&str; 8] = [
            "additionalProperties",
            "patternProperties",
            "propertyNames",
            "unevaluatedProperties",
            "not",
            "if",
            "dependencies",
            "dependentRequired",
        ];
        let is_map = |it: &Branch| {
            it.keys().next().is_none() && it.all("patternProperties").next().is_none()
        };
        let [own, others] =
            [a, b].map(|it| self.branches(&Vec::from_iter(it.all("additionalProperties"))));
        if is_map(a)
            && is_map(b)
            && self.exclude_at(&own, &others, depth + 1).is_some_and(|it| it.is_empty())
        {
            return Some(vec![json!({"minProperties": 1})]);
        }
        let is_within = is_understood && HARD.iter().all(|it| b.all(it).all(|it| it == true));
        // A grammar cannot keep an unlisted key from repeating, so only one of them surely counts.
        let countable = HashSet::<_>::from_iter(a.required()).len() as u64 + 1;
        let is_countable =
            |it: &Value| it["minProperties"].as_u64().is_none_or(|it| it <= countable);
        match separate_counts(a, b, "Properties") {
            Some(found) => found.iter().all(is_countable).then_some(found),
            None => impossible().filter(|_| is_within),
        }
    }
}

fn separate_counts(a: &Branch, b: &Branch, kind: &str) -> Option<Conditions> {
    let ((own_min, own_max), (min, max)) =
        (a.counts(kind).into_inner(), b.counts(kind).into_inner());
    let above = (own_max > max).then(|| json!({format!("min{kind}"): max + 1}));
    let below = (own_min < min).then(|| json!({format!("max{kind}"): min - 1}));
    if own_max < min || own_min > max {
        Some(Vec::new())
    } else {
        above.or(below).map(|it| vec![it])
    }
}

fn separate_numbers(a: &Branch, b: &Branch) -> Option<Conditions> {
    let mut outside = Vec::new();
    for sign in [1.0, -1.0] {
        let ((low, is_open), (high, is_high_open)) = (b.lower_bound(sign), a.lower_bound(-sign));
        if -high < low || -high == low && (is_open || is_high_open) {
            return Some(Vec::new());
        }
        if a.lower_bound(sign) < (low, is_open) {
            outside.push(json!({bound_keywords(-sign)[usize::from(!is_open)]: low * sign}));
        }
    }
    if !outside.is_empty() {
        return Some(vec![json!({"anyOf": outside})]);
    }
    impossible()
        .filter(|_| b.all("multipleOf").next().is_none() && (a.is_integer() || !b.is_integer()))
}

fn all_of(conditions: Conditions) -> Value {
    if conditions.is_empty() { true.into() } else { with_keyword("allOf", conditions) }
}
