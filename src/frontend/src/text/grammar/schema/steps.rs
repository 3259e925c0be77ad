//! Counts the work of rewriting all of one call's schemas.
//!
//! The rewrite runs in the server's own process, where it cannot be killed. It compares branches in
//! pairs and copies subschemas, so the size of a schema bounds neither its time nor its memory.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Error, Result, ensure};
use serde_json::Value;

use super::pattern;
use crate::text::grammar::{CompileBudget, MAX_COMPILE_TIME};

/// A step stands for one small comparison, or for at most about 25 bytes that are kept.
const MAX_STEPS: usize = 4_000_000;

/// The steps for a value, and what an object and each of its members add to that.
const VALUE: usize = 3;
pub const OBJECT: usize = 12;
const MEMBER: usize = 3;

pub struct Steps<'a> {
    spent: Cell<usize>,
    budget: &'a CompileBudget,
    began: Instant,
    /// Generators repeat a pattern in every tool, and a look-ahead is slow to translate.
    translations: RefCell<HashMap<String, Result<Vec<String>, String>>>,
}

impl<'a> Steps<'a> {
    pub fn new(budget: &'a CompileBudget) -> Self {
        Self {
            spent: Cell::new(0),
            budget,
            began: Instant::now(),
            translations: RefCell::default(),
        }
    }

    /// Counts work, and says whether it may go on. Once it may not, it never may again.
    pub fn allow(&self, steps: usize) -> bool {
        let spent = self.spent.get().saturating_add(steps);
        let may_go_on = spent <= MAX_STEPS && self.budget.check(self.began).is_ok();
        self.spent.set(if may_go_on { spent } else { usize::MAX });
        may_go_on
    }

    pub fn spend(&self, steps: usize) -> Result<()> {
        ensure!(
            self.allow(steps),
            "the schema is too complex to rewrite in {MAX_COMPILE_TIME:?} and 100 MB"
        );
        Ok(())
    }

    /// Charges for a value that has just been made or copied.
    pub fn keep(&self, value: Value) -> Result<Value> {
        self.spend(size(&value)).map(|()| value)
    }

    /// See [`pattern::translate`].
    pub fn regexes(&self, source: &str) -> Result<Vec<String>> {
        self.spend(pattern::cost(source))?;
        let mut known = self.translations.borrow_mut();
        let translate = || pattern::translate(source, self).map_err(|error| error.to_string());
        let regexes = known.entry(source.into()).or_insert_with(translate).clone();
        let regexes = regexes.map_err(Error::msg)?;
        self.spend(regexes.iter().map(|it| OBJECT + text_size(it)).sum())?;
        Ok(regexes)
    }
}

/// The steps that a copy of `value` counts as.
pub fn size(value: &Value) -> usize {
    VALUE
        + match value {
            Value::String(text) => text_size(text),
            Value::Array(items) => items.iter().map(size).sum(),
            Value::Object(members) => {
                OBJECT + members.iter().map(|(key, it)| key_size(key) + size(it)).sum::<usize>()
            }
            _ => 0,
        }
}

pub fn key_size(key: &str) -> usize {
    MEMBER + text_size(key)
}

/// Text counts as more than its memory, because it is also written out for the compiler.
fn text_size(text: &str) -> usize {
    text.len().div_ceil(8)
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokio_util::sync::CancellationToken;

    use super::super::{Use, complement::complement, rewrite};
    use super::*;

    #[test]
    fn a_rewrite_stops_when_its_client_leaves_or_its_time_is_up() {
        let (schema, abandoned) = (json!({"pattern": "^(?!a)"}), CancellationToken::new());
        let budget = CompileBudget::full(abandoned.clone());
        assert!(rewrite(&schema, Use::Tool("f"), &Steps::new(&budget)).is_ok());
        abandoned.cancel();
        assert!(rewrite(&schema, Use::Tool("f"), &Steps::new(&budget)).is_err());
        assert!(complement("^a", &Steps::new(&budget)).is_err());

        let budget = CompileBudget::default();
        let began = Instant::now() - 2 * MAX_COMPILE_TIME;
        assert!(rewrite(&schema, Use::Format, &Steps { began, ..Steps::new(&budget) }).is_err());
        assert!(budget.is_spent());
    }

    #[test]
    fn every_copy_is_charged_by_its_size() {
        let long = "a".repeat(80_000);
        let optional = Value::from_iter((0..50).map(|at| (format!("p{at}"), true)));
        let shared = json!({"$ref": "#/$defs/long"});
        let copiers = [
            (json!({"oneOf": [shared, {"const": "b"}]}), json!({"enum": [long, "b"]})),
            (json!({"propertyNames": shared}), json!({"enum": [long]})),
            (
                json!({"allOf": [shared], "unevaluatedProperties": false}),
                json!({"properties": {&long: true}}),
            ),
        ];
        let mut schemas = Vec::from_iter(copiers.map(
            |(copier, long)| json!({"prefixItems": vec![copier; 50], "$defs": {"long": long}}),
        ));
        schemas.push(json!({"properties": optional, "required": [long], "maxProperties": 2}));
        for schema in schemas {
            let budget = CompileBudget::default();
            let steps = Steps::new(&budget);
            let rewritten = rewrite(&schema, Use::Format, &steps).unwrap();
            assert!(size(&rewritten) > 50 * text_size(&long));
            assert!(steps.spent.get() > size(&rewritten) * 9 / 10);
        }
    }

    #[test]
    fn a_pattern_is_translated_once_for_all_tools() {
        let budget = CompileBudget::default();
        let steps = Steps::new(&budget);
        let first = steps.regexes("^(?!a)").unwrap();
        let spent = steps.spent.get();
        assert_eq!(steps.regexes("^(?!a)").unwrap(), first);
        assert!(steps.spent.get() - spent < spent / 10);
    }
}
