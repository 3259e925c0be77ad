//! The tool calls in a chat completion's reply.

use std::collections::{HashMap, HashSet};

use schemars::JsonSchema;
use serde::Serialize;

use super::custom_tools::custom_input;
use crate::request::{CallDelta, ToolCall};

pub struct ChatCalls {
    custom_tools: HashSet<String>,
    /// Each choice's open call of a custom tool. Its input is in JSON, so it is sent whole.
    open: HashMap<usize, CallDelta>,
}

impl ChatCalls {
    pub fn new(custom_tools: HashSet<String>) -> Self {
        Self { custom_tools, open: HashMap::new() }
    }

    pub fn whole(&self, calls: Vec<CallDelta>) -> Vec<NewCall> {
        let convert = |CallDelta { call, .. }| match self.custom_tools.contains(&call.name) {
            true => NewCall::custom(None, call),
            false => NewCall::function(None, call),
        };
        calls.into_iter().map(convert).collect()
    }

    pub fn deltas(&mut self, choice: usize, calls: Vec<CallDelta>) -> Vec<NewCall> {
        let mut deltas = Vec::new();
        for CallDelta { index, call } in calls {
            if let Some(open) = self.open.get_mut(&choice).filter(|open| open.index == index) {
                open.call.arguments += &call.arguments;
                continue;
            }
            deltas.extend(self.finish(choice));
            if self.custom_tools.contains(&call.name) {
                let rest = ToolCall { arguments: call.arguments, ..ToolCall::default() };
                self.open.insert(choice, CallDelta { index, call: rest });
                deltas.push(NewCall::custom(
                    Some(index),
                    ToolCall { arguments: String::new(), ..call },
                ));
            } else {
                deltas.push(NewCall::function(Some(index), call));
            }
        }
        deltas
    }

    pub fn finish(&mut self, choice: usize) -> Option<NewCall> {
        self.open.remove(&choice).map(|open| NewCall::custom(Some(open.index), open.call))
    }
}

/// In a stream, only a call's first delta has its id, type and name
#[derive(Serialize, JsonSchema)]
pub struct NewCall {
    /// Only in a stream
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    function: Option<NewFunctionCall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    custom: Option<NewCustomCall>,
}

#[derive(Serialize, JsonSchema)]
struct NewFunctionCall {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    name: String,
    /// JSON text
    arguments: String,
}

#[derive(Serialize, JsonSchema)]
struct NewCustomCall {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    name: String,
    input: String,
}

impl NewCall {
    fn function(index: Option<usize>, ToolCall { id, name, arguments }: ToolCall) -> Self {
        Self {
            function: Some(NewFunctionCall { name, arguments }),
            ..Self::head(index, id, "function")
        }
    }

    /// Arguments that were cut short are given as they are.
    fn custom(index: Option<usize>, ToolCall { id, name, arguments }: ToolCall) -> Self {
        let input = custom_input(&arguments).unwrap_or(arguments);
        Self { custom: Some(NewCustomCall { name, input }), ..Self::head(index, id, "custom") }
    }

    fn head(index: Option<usize>, id: String, kind: &'static str) -> Self {
        Self { index, r#type: (!id.is_empty()).then_some(kind), id, function: None, custom: None }
    }
}
