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
mod keywords;
mod objects;
mod pattern;
mod steps;

use anyhow::{Context, Result, ensure};
pub use branch::are_equal;
use definitions::Definitions;
use document::Document;
pub use fault::locate;
use keywords::Rewritten;
use serde_json::{Map, Value, json};
pub use steps::Steps;
use steps::{OBJECT, key_size};

use crate::request::Tool;

/// Marks an array whose items must differ. llguidance ignores it, and the matcher enforces it.
pub const UNIQUE: &str = "x-unique-items";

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
