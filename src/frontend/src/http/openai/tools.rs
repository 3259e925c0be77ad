//! The tools of a chat completion, and the forms of a choice and of arguments that responses share.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::custom_tools::{InputFormat, custom_tool};
use crate::http::fields::{IgnoredTools, OPENAI_TOOLS, inside, not_one_of, required};
use crate::request::{Failure, Tool, ToolChoice};

#[derive(Deserialize, JsonSchema)]
pub struct ChatTool {
    /// function or custom
    r#type: Option<String>,
    function: Option<FunctionTool>,
    custom: Option<ChatCustomTool>,
}

#[derive(Deserialize, JsonSchema)]
struct ChatCustomTool {
    name: Option<String>,
    description: Option<String>,
    /// What its input looks like
    format: Option<InputFormat>,
}

#[derive(Deserialize, JsonSchema)]
struct FunctionTool {
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    /// A JSON schema
    parameters: Option<Value>,
    /// Constrain every call to match `parameters`
    strict: Option<bool>,
}

impl ChatTool {
    pub fn custom_name(&self) -> Option<String> {
        self.custom.as_ref().filter(|_| self.r#type.as_deref() == Some("custom"))?.name.clone()
    }

    /// `None` for a hosted tool.
    pub fn convert(self, ignored: &mut IgnoredTools) -> Result<Option<Tool>, Failure> {
        if ignored.note(self.r#type.as_deref(), OPENAI_TOOLS) {
            return Ok(None);
        }
        let (field, tool) = match self.r#type.as_deref() {
            None | Some("function") => ("function", required("function", self.function)?.convert()),
            Some("custom") => ("custom", required("custom", self.custom)?.convert()),
            Some(other) => return Err(not_one_of("type", "function or custom", other)),
        };
        tool.map(Some).map_err(|failure| inside(field, failure))
    }
}

impl ChatCustomTool {
    fn convert(self) -> Result<Tool, Failure> {
        custom_tool(required("name", self.name)?, self.description, self.format)
    }
}

impl FunctionTool {
    fn convert(self) -> Result<Tool, Failure> {
        let Self { r#type, name, description, parameters, strict } = self;
        only_functions("type", r#type)?;
        let name = required("name", name)?;
        Ok(Tool { name, description, parameters, strict: strict == Some(true), grammar: None })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be auto, none, required or an object that names a function")]
pub enum WireToolChoice {
    Mode(String),
    Named {
        r#type: Option<String>,
        namespace: Option<String>,
        name: Option<String>,
        function: Option<FunctionName>,
        custom: Option<FunctionName>,
    },
}

#[derive(Deserialize, JsonSchema)]
pub struct FunctionName {
    name: String,
}

impl WireToolChoice {
    /// `offered` gives the name that the model knows a tool by, from its namespace and its name.
    pub fn convert(
        self,
        offered: impl FnOnce(Option<String>, String) -> String,
    ) -> Result<ToolChoice, Failure> {
        match self {
            Self::Mode(mode) => match mode.as_str() {
                "auto" => Ok(ToolChoice::Auto),
                "none" => Ok(ToolChoice::None),
                "required" => Ok(ToolChoice::Required),
                other => Err(not_one_of("tool_choice", "auto, none or required", other)),
            },
            Self::Named { r#type, namespace, name, function, custom } => {
                only_functions("tool_choice.type", r#type.filter(|it| it != "custom"))?;
                let name = function.or(custom).map(|tool| tool.name).or(name);
                let unnamed = || Failure::invalid("tool_choice", "must name a function");
                name.map(|name| ToolChoice::Named(offered(namespace, name))).ok_or_else(unnamed)
            }
        }
    }
}

fn only_functions(field: &str, kind: Option<String>) -> Result<(), Failure> {
    match kind.as_deref() {
        None | Some("function") => Ok(()),
        Some(other) => Err(not_one_of(field, "function", other)),
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be an object, or its JSON text")]
pub enum Arguments {
    Text(String),
    Object(Map<String, Value>),
}

impl Arguments {
    pub fn text(arguments: Option<Self>) -> String {
        match arguments {
            Some(Self::Text(text)) if !text.is_empty() => text,
            Some(Self::Object(object)) => Value::Object(object).to_string(),
            _ => "{}".into(),
        }
    }
}
