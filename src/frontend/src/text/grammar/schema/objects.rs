//! Rewrites the keywords about an object's keys that llguidance lacks, or has only in part.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::branch::Branch;
use super::steps::Steps;
use super::{Rewriter, any_of, formats, pattern};

/// The most sets of optional keys that a limit on their number may be spelt out as.
const MAX_KEY_SETS: usize = 128;

impl<'a> Rewriter<'a> {
    /// Patterns with the same schema are joined, because llguidance needs them not to overlap.
    pub(super) fn pattern_properties(&mut self, value: &'a Value) -> Result<Value> {
        let mut groups: Vec<(Vec<String>, Value)> = Vec::new();
        for (pattern, schema) in value.as_object().context("must be an object")? {
            let (regex, schema) = (self.key_regex(pattern)?, self.schema(schema)?);
            self.steps.spend(groups.len())?;
            match groups.iter_mut().find(|(_, known)| *known == schema) {
                Some((known, _)) => known.push(regex),
                None => groups.push((vec![regex], schema)),
            }
        }
        let groups = Vec::from_iter(groups.into_iter().map(|(all, schema)| (either(&all), schema)));
        for (index, (a, _)) in groups.iter().enumerate() {
            for (b, _) in &groups[..index] {
                self.steps.spend(pattern::cost(a) + pattern::cost(b))?;
                let both = pattern::compile(&[a.clone(), b.clone()]);
                ensure!(
                    both.is_ok_and(|mut it| it.always_empty()),
                    "a key could match two patterns"
                );
            }
        }
        Ok(groups.into_iter().collect())
    }

    fn key_regex(&self, pattern: &str) -> Result<String> {
        let mut regexes = self.steps.regexes(pattern)?;
        // A pattern that is only a look-ahead leaves a regex that matches anything.
        if regexes.len() > 1 {
            regexes.retain(|it| !["^", &any_text("*"), &any_text("*$")].contains(&it.as_str()));
        }
        ensure!(regexes.len() == 1, "a look-ahead cannot be enforced on keys");
        Ok(regexes.remove(0))
    }

    pub(super) fn property_names(&mut self, value: &'a Value) -> Result<Value> {
        let (mut names, mut regexes) = (Map::new(), Vec::new());
        for branch in self.document.branches(&[value]).iter().filter(|it| it.has_type("string")) {
            ensure!(
                ["not", "if", "oneOf"].iter().all(|it| branch.all(it).next().is_none()),
                "it is too complex"
            );
            if let Some(values) = branch.values() {
                // Each value is looked up in the list.
                self.steps.spend(values.len().pow(2) / 16)?;
                let allowed = values.into_iter().filter(|it| self.document.may_allow(branch, it));
                names.extend(
                    allowed.filter_map(Value::as_str).map(|it| (it.to_owned(), true.into())),
                );
                continue;
            }
            let mut rules =
                branch.patterns().map(|it| self.key_regex(it)).collect::<Result<Vec<_>>>()?;
            // Generators that write a pattern beside a format make it say the same.
            if rules.is_empty() {
                for format in branch.all("format").filter_map(Value::as_str) {
                    rules.extend(formats::key_regex(format)?);
                }
            }
            let (least, most) = branch.counts("Length").into_inner();
            if least > 0 || most < u64::MAX {
                let most = if most < u64::MAX { most.to_string() } else { String::new() };
                rules.push(format!("^(?s:.{{{least},{most}}})$"));
            }
            match &rules[..] {
                [] => return Ok(true.into()),
                [regex] => regexes.push(regex.clone()),
                _ => bail!("only one of a pattern, a format and a length can be enforced on keys"),
            }
        }
        let mut schema = json!({"properties": names, "additionalProperties": false});
        if !regexes.is_empty() {
            schema["patternProperties"] = json!({either(&regexes): true});
        }
        self.steps.keep(schema)
    }

    /// Either a key is absent, or what depends on it holds.
    pub(super) fn dependencies(&mut self, node: &'a Value, value: &'a Value) -> Result<Value> {
        let (branch, mut all) = (Branch(vec![node]), Vec::new());
        let is_required = |key: &str| branch.required().any(|it| it == key);
        for (key, dependent) in value.as_object().context("must be an object")? {
            self.steps
                .spend(branch.required().count() * dependent.as_array().map_or(1, Vec::len))?;
            let consequence = match dependent {
                Value::Array(keys) if keys.iter().filter_map(Value::as_str).all(is_required) => {
                    continue;
                }
                Value::Array(_) => self.steps.keep(json!({"required": dependent}))?,
                Value::String(_) => self.steps.keep(json!({"required": [dependent]}))?,
                _ => self.schema(dependent)?,
            };
            let absent = self.steps.keep(json!({"properties": {key: false}}))?;
            all.push(if is_required(key) {
                consequence
            } else {
                any_of(vec![absent, consequence])
            });
        }
        Ok(self.definitions.all_of(all))
    }

    pub(super) fn unevaluated_properties(
        &mut self,
        node: &'a Value,
        value: &'a Value,
    ) -> Result<Value> {
        let others = self.schema(value)?;
        let branches = self.document.branches(&[node]);
        let has = |keyword| branches.iter().any(|it| it.all(keyword).next().is_some());
        if others == true || node.get("additionalProperties").is_some() {
            return Ok(true.into());
        }
        let is_simple = !["patternProperties", "if", "dependentSchemas"].into_iter().any(has);
        match &branches[..] {
            [branch] if is_simple => {
                let listed = Value::from_iter(branch.keys().map(|key| (key, true)));
                let members =
                    [("properties", self.steps.keep(listed)?), ("additionalProperties", others)];
                Ok(Value::from_iter(members))
            }
            _ => bail!("it cannot be enforced beside a union, a condition or patterns"),
        }
    }

    /// llguidance counts keys only where all that are listed are required, so the sets of optional
    /// keys that meet the limit are spelt out.
    pub(super) fn key_count(&self, node: &'a Value, keyword: &str, limit: u64) -> Result<Value> {
        let is_least = keyword == "minProperties";
        // Several keys can be counted only if they are listed, which a combined schema may do.
        let branch = match is_least.then(|| self.document.branches(&[node])).as_deref() {
            Some([whole]) if limit > 1 => whole.clone(),
            _ => Branch(vec![node]),
        };
        self.steps.spend(branch.required().count() + branch.keys().count())?;
        let mut seen = HashSet::<_>::from_iter(branch.required());
        let spare = (limit as usize).checked_sub(seen.len());
        let optional = Vec::from_iter(branch.keys().filter(|&key| seen.insert(key)));
        let plain = json!({keyword: limit});
        // A grammar cannot keep an unlisted key from repeating, so only one of them surely counts.
        let needs_listed = is_least && spare > Some(1);
        let spare = match spare {
            None | Some(0) if is_least => return Ok(true.into()),
            Some(spare) if needs_listed && spare > optional.len() => {
                bail!("it cannot be enforced on keys that are not listed in properties")
            }
            Some(spare) if !optional.is_empty() => spare,
            _ => return Ok(plain),
        };
        let require = |keys: Vec<&'a str>| match is_least {
            true => json!({"required": keys}),
            false => {
                let allowed =
                    Value::from_iter(branch.required().chain(keys).map(|key| (key, true)));
                json!({"properties": allowed, "additionalProperties": false})
            }
        };
        let only_unlisted = (!needs_listed).then(|| {
            let mut schema = plain;
            schema["properties"] = optional.iter().map(|&key| (key, false)).collect();
            schema
        });
        let sets = subsets(&optional, spare.min(optional.len()), self.steps)?;
        let options = sets.into_iter().map(require).chain(only_unlisted);
        Ok(any_of(options.map(|it| self.steps.keep(it)).collect::<Result<_>>()?))
    }
}

fn either(regexes: &[String]) -> String {
    match regexes {
        [regex] => regex.clone(),
        _ => format!("(?:{})", regexes.join(")|(?:")),
    }
}

fn any_text(ending: &str) -> String {
    format!("^{}{ending}", pattern::ANY_LETTER)
}

fn subsets<'k>(keys: &[&'k str], size: usize, steps: &Steps) -> Result<Vec<Vec<&'k str>>> {
    let mut sets: Vec<Vec<&str>> = vec![Vec::new()];
    for (index, &key) in keys.iter().enumerate() {
        steps.spend(sets.iter().map(|set| 1 + set.len() / 16).sum())?;
        let longer =
            sets.iter().filter(|set| set.len() < size).map(|set| [&set[..], &[key]].concat());
        sets.extend(Vec::from_iter(longer));
        sets.retain(|set| set.len() + keys.len() - index > size);
        ensure!(sets.len() <= MAX_KEY_SETS, "there are too many optional properties to count");
    }
    Ok(sets)
}
