//! The `$defs` of a rewritten schema.
//!
//! llguidance cannot intersect a schema with a definition that it is still inside. Such an
//! intersection becomes a definition of its own, into which the others are copied at the end.

use std::collections::HashMap;
use std::ptr::from_ref;

use serde_json::{Value, json};

use super::steps::{Steps, size};
use super::with_keyword;
use crate::text::schema_types::listed;

const PREFIX: &str = "#/$defs/";
const UNIONS_AND_INTERSECTIONS: [&str; 2] = ["anyOf", "allOf"];
const MAX_COPY_DEPTH: usize = 32;

#[derive(Default)]
pub struct Definitions {
    index_of: HashMap<*const Value, usize>,
    /// Unset while the definition is being rewritten.
    bodies: Vec<Option<Value>>,
    /// Whether the definition was found to be, or to combine, one that was unfinished.
    is_circular: Vec<bool>,
    intersections: Vec<usize>,
}

impl Definitions {
    /// A reference to the rewritten `target`, if that has begun.
    pub fn reference(&self, target: &Value) -> Option<Value> {
        let index = *self.index_of.get(&from_ref(target))?;
        // llguidance refuses a reference to `false` even where it is optional.
        let constant = self.bodies[index].as_ref().filter(|it| it.is_boolean());
        Some(constant.cloned().unwrap_or_else(|| reference_to(index)))
    }

    pub fn begin(&mut self, target: &Value) -> usize {
        self.index_of.insert(from_ref(target), self.bodies.len());
        self.add(None)
    }

    pub fn end(&mut self, index: usize, body: Value) {
        self.is_circular[index] = self.is_unfinished(&body);
        self.bodies[index] = Some(body);
    }

    /// A schema that matches what all of the parts match.
    pub fn all_of(&mut self, mut parts: Vec<Value>) -> Value {
        parts.retain(|part| *part != true);
        if parts.contains(&Value::Bool(false)) {
            false.into()
        } else if parts.len() < 2 {
            parts.pop().unwrap_or(true.into())
        } else if parts.iter().any(|part| self.is_unfinished(part)) {
            self.intersections.push(self.bodies.len());
            reference_to(self.add(Some(with_keyword("allOf", parts))))
        } else {
            with_keyword("allOf", parts)
        }
    }

    /// Returns `None` if a definition is its own branch, or the copies grow too large.
    pub fn finish(mut self, steps: &Steps) -> Option<Vec<(String, Value)>> {
        for index in std::mem::take(&mut self.intersections) {
            self.bodies[index] = Some(self.copy(self.bodies[index].as_ref()?, steps, 0)?);
        }
        let bodies = self.bodies.into_iter().enumerate();
        bodies.map(|(index, body)| Some((index.to_string(), body?))).collect()
    }

    fn add(&mut self, body: Option<Value>) -> usize {
        self.bodies.push(body);
        self.is_circular.push(true);
        self.bodies.len() - 1
    }

    fn is_unfinished(&self, schema: &Value) -> bool {
        let mut parts = UNIONS_AND_INTERSECTIONS.into_iter().flat_map(|it| listed(schema, it));
        index_in(schema).is_some_and(|it| self.is_circular[it])
            || parts.any(|it| self.is_unfinished(it))
    }

    fn copy(&self, schema: &Value, steps: &Steps, depth: usize) -> Option<Value> {
        if depth > MAX_COPY_DEPTH || !steps.allow(size(schema)) {
            return None;
        }
        if let Some(index) = index_in(schema) {
            return self.copy(self.bodies[index].as_ref()?, steps, depth + 1);
        }
        let mut copy = schema.clone();
        for keyword in UNIONS_AND_INTERSECTIONS.into_iter().filter(|it| schema.get(it).is_some()) {
            let parts = listed(schema, keyword).iter().map(|it| self.copy(it, steps, depth + 1));
            copy[keyword] = parts.collect::<Option<_>>()?;
        }
        Some(copy)
    }
}

fn reference_to(index: usize) -> Value {
    json!({"$ref": format!("{PREFIX}{index}")})
}

fn index_in(schema: &Value) -> Option<usize> {
    schema["$ref"].as_str()?.strip_prefix(PREFIX)?.parse().ok()
}
