//! Function tools. A chat completion nests a function's fields; a response has them flat.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::http::fields::{inside, not_one_of, required};
use crate::request::{Failure, Tool, ToolChoice};

#[derive(Deserialize, JsonSchema)]
pub struct ChatTool {
    r#type: Option<String>,
    function: Option<FunctionTool>,
}

#[derive(Deserialize, JsonSchema)]
pub struct FunctionTool {
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    /// A JSON schema
    parameters: Option<Value>,
    /// Constrain every call to match `parameters`
    strict: Option<bool>,
}

impl ChatTool {
    pub fn convert(self) -> Result<Tool, Failure> {
        only_functions("type", self.r#type)?;
        required("function", self.function)?.convert().map_err(|it| inside("function", it))
    }
}

impl FunctionTool {
    pub fn convert(self) -> Result<Tool, Failure> {
        let Self { r#type, name, description, parameters, strict } = self;
        only_functions("type", r#type)?;
        let name = required("name", name)?;
        Ok(Tool { name, description, parameters, strict: strict == Some(true) })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be auto, none, required or an object that names a function")]
pub enum WireToolChoice {
    Mode(String),
    Named { r#type: Option<String>, name: Option<String>, function: Option<FunctionName> },
}

#[derive(Deserialize, JsonSchema)]
pub struct FunctionName {
    name: String,
}

impl WireToolChoice {
    pub fn convert(self) -> Result<ToolChoice, Failure> {
        match self {
            Self::Mode(mode) => match mode.as_str() {
                "auto" => Ok(ToolChoice::Auto),
                "none" => Ok(ToolChoice::None),
                "required" => Ok(ToolChoice::Required),
                other => Err(not_one_of("tool_choice", "auto, none or required", other)),
            },
            Self::Named { r#type, name, function } => {
                only_functions("tool_choice.type", r#type)?;
                let name = function.map(|function| function.name).or(name);
                let unnamed = || Failure::invalid("tool_choice", "must name a function");
                name.map(ToolChoice::Named).ok_or_else(unnamed)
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
