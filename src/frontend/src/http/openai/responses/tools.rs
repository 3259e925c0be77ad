//! Offers the tools of a response to the model as plain functions, and maps its calls back.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::http::fields::{IgnoredTools, OPENAI_TOOLS, each, not_one_of, required};
use crate::http::openai::custom_tools::{InputFormat, custom_tool};
use crate::request::{Failure, Tool};

const MAX_NAMESPACE_BYTES: usize = 128;

#[derive(Deserialize, JsonSchema)]
pub struct ResponseTool {
    /// function, custom or namespace. A hosted tool, such as web_search, is ignored
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    /// A function's JSON schema
    parameters: Option<Value>,
    /// Constrain every call to match `parameters`
    strict: Option<bool>,
    /// What a custom tool's input looks like
    format: Option<InputFormat>,
    /// The tools of a namespace
    tools: Option<Vec<ResponseTool>>,
}

/// A tool as the client knows it.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct ToolName {
    pub namespace: Option<String>,
    pub name: String,
}

#[derive(Clone)]
pub struct Callee {
    pub tool: ToolName,
    pub is_custom: bool,
}

/// Gathers the tools of a request.
#[derive(Default)]
pub struct ToolList {
    tools: Vec<(Callee, Tool)>,
    /// Where each name is in `tools`.
    places: HashMap<ToolName, usize>,
    pub ignored: IgnoredTools,
}

impl ToolList {
    /// Adds a list of tools. One that an earlier list has too takes its place.
    pub fn add(&mut self, tools: Vec<ResponseTool>) -> Result<(), Failure> {
        let earlier = self.tools.len();
        let tools = each("tools", tools, |tool| tool.flatten(&mut self.ignored))?;
        for entry in tools.into_iter().flatten() {
            match *self.places.entry(entry.0.tool.clone()).or_insert(self.tools.len()) {
                place if place < earlier => self.tools[place] = entry,
                _ => self.tools.push(entry),
            }
        }
        Ok(())
    }

    /// A tool keeps its plain name, which instructions use, unless another tool has it too.
    pub fn offer(self) -> (Vec<Tool>, Callees) {
        let mut counts = HashMap::<&str, usize>::new();
        self.places.keys().for_each(|tool| *counts.entry(&tool.name).or_default() += 1);
        let (mut offered, mut callees) = (Vec::new(), Callees::default());
        for (callee, mut tool) in self.tools {
            if let Some(namespace) = &callee.tool.namespace
                && counts[tool.name.as_str()] > 1
            {
                tool.name = format!("{namespace}__{}", tool.name);
            }
            callees.offered_names.insert(callee.tool.clone(), tool.name.clone());
            callees.by_offered_name.insert(tool.name.clone(), callee);
            offered.push(tool);
        }
        (offered, callees)
    }
}

#[derive(Default)]
pub struct Callees {
    by_offered_name: HashMap<String, Callee>,
    offered_names: HashMap<ToolName, String>,
}

impl Callees {
    /// The name that the model knows `tool` by.
    pub fn offered_name(&self, tool: ToolName) -> String {
        self.offered_names.get(&tool).cloned().unwrap_or(tool.name)
    }

    /// The tool that the model calls `name`.
    pub fn get(&self, name: &str) -> Callee {
        self.by_offered_name.get(name).cloned().unwrap_or_else(|| Callee {
            tool: ToolName { namespace: None, name: name.into() },
            is_custom: false,
        })
    }
}

impl ResponseTool {
    fn flatten(self, ignored: &mut IgnoredTools) -> Result<Vec<(Callee, Tool)>, Failure> {
        if ignored.note(self.r#type.as_deref(), OPENAI_TOOLS) {
            return Ok(Vec::new());
        }
        if self.r#type.as_deref() != Some("namespace") {
            return Ok(vec![self.convert(None, "function, custom or namespace")?]);
        }
        let namespace = required("name", self.name)?;
        // It is copied for each of its tools.
        if namespace.len() > MAX_NAMESPACE_BYTES {
            return Err(Failure::invalid("name", format!("is over {MAX_NAMESPACE_BYTES} bytes")));
        }
        let mut about = self.description.filter(|it| !it.is_empty());
        each("tools", required("tools", self.tools)?, |inner| {
            let (callee, mut tool) =
                inner.convert(Some(namespace.clone()), "function or custom")?;
            let about = about.take().map_or_else(String::new, |it| format!(": {it}"));
            let own = tool.description.unwrap_or_default();
            tool.description = Some(format!("[{namespace}{about}] {own}").trim_end().into());
            Ok((callee, tool))
        })
    }

    fn convert(self, namespace: Option<String>, types: &str) -> Result<(Callee, Tool), Failure> {
        let is_custom = match self.r#type.as_deref() {
            None | Some("function") => false,
            Some("custom") => true,
            Some(other) => return Err(not_one_of("type", types, other)),
        };
        let Self { name, description, parameters, strict, format, .. } = self;
        let (name, strict) = (required("name", name)?, strict == Some(true));
        let callee = Callee { tool: ToolName { namespace, name: name.clone() }, is_custom };
        let tool = match is_custom {
            true => custom_tool(name, description, format)?,
            false => Tool { name, description, parameters, strict, grammar: None },
        };
        Ok((callee, tool))
    }
}
