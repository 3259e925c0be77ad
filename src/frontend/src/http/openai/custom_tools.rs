//! A custom tool takes free text. The model is offered it as a function with one string.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use crate::http::fields::{inside, not_one_of, required};
use crate::request::{Failure, Tool, ToolCall};

#[derive(Deserialize, JsonSchema)]
pub struct InputFormat {
    /// text or grammar
    r#type: String,
    /// A chat completion has the grammar here, and a response has its fields beside `type`
    grammar: Option<InputGrammar>,
    /// lark or regex
    syntax: Option<String>,
    definition: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct InputGrammar {
    /// lark or regex
    syntax: Option<String>,
    definition: Option<String>,
}

pub fn custom_tool(
    name: String,
    description: Option<String>,
    format: Option<InputFormat>,
) -> Result<Tool, Failure> {
    let format = format.filter(|it| it.r#type != "text").map(InputFormat::convert).transpose();
    let (rule, grammar) = format.map_err(|failure| inside("format", failure))?.unzip();
    let about = format!("The tool's whole input, {}", rule.as_deref().unwrap_or("as text."));
    let parameters = Some(json!({
        "type": "object", "properties": {Tool::INPUT: {"type": "string", "description": about}},
        "required": [Tool::INPUT], "additionalProperties": false,
    }));
    Ok(Tool { name, description, parameters, strict: grammar.is_some(), grammar })
}

impl InputFormat {
    fn convert(self) -> Result<(String, String), Failure> {
        let Self { r#type, grammar, syntax, definition } = self;
        match grammar {
            _ if r#type != "grammar" => Err(not_one_of("type", "text or grammar", &r#type)),
            Some(grammar) => grammar.convert().map_err(|failure| inside("grammar", failure)),
            None => InputGrammar { syntax, definition }.convert(),
        }
    }
}

impl InputGrammar {
    /// What the model is told, and the grammar in Lark.
    fn convert(self) -> Result<(String, String), Failure> {
        let definition = required("definition", self.definition)?;
        match required("syntax", self.syntax)?.as_str() {
            "lark" => Ok((format!("in this Lark grammar:\n{definition}"), definition)),
            "regex" => Ok((
                format!("which matches this regular expression:\n{definition}"),
                format!("start: /{}/", llguidance::regex_to_lark(&definition, "")),
            )),
            other => Err(not_one_of("syntax", "lark or regex", other)),
        }
    }
}

/// The arguments of the function call that stands for a custom tool's call.
pub fn custom_arguments(input: &str) -> String {
    json!({Tool::INPUT: input}).to_string()
}

/// The reverse of [`custom_arguments`]. A model may name the one parameter otherwise.
pub fn custom_input(arguments: &str) -> Option<String> {
    let arguments = ToolCall::parse_arguments(arguments)?;
    let only = arguments.values().next().filter(|_| arguments.len() == 1);
    arguments.get(Tool::INPUT).or(only)?.as_str().map(str::to_owned)
}
