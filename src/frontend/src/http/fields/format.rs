//! The structured output fields of OpenAI, llama-server and vLLM.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::{inside, not_one_of, required};
use crate::request::{Failure, Format, check_value_count};

#[derive(Deserialize, JsonSchema)]
pub struct FormatFields {
    response_format: Option<ResponseFormat>,
    json_schema: Option<Value>,
    /// GBNF or Lark
    grammar: Option<String>,
    structured_outputs: Option<StructuredOutputs>,
    /// A JSON schema, or its text
    guided_json: Option<Value>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    guided_grammar: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct ResponseFormat {
    /// text, json_object or json_schema
    r#type: Option<String>,
    schema: Option<Value>,
    /// Where a chat completion keeps its `schema`
    json_schema: Option<SchemaHolder>,
}

#[derive(Deserialize, JsonSchema)]
struct SchemaHolder {
    schema: Option<Value>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct StructuredOutputs {
    json: Option<Value>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    grammar: Option<String>,
}

impl FormatFields {
    /// Returns each format that was asked for, with the field that asked.
    pub fn formats(self) -> Result<Vec<(&'static str, Format)>, Failure> {
        let vllm = self.structured_outputs.unwrap_or_default();
        let response_format = self.response_format.map(|it| it.format("response_format"));
        let schema = |field, schema: Option<Value>| {
            Ok((field, schema.map(|schema| schema_or_its_text(field, schema)).transpose()?))
        };
        let grammar = |text: Option<String>| text.filter(|it| !it.is_empty()).map(Format::Grammar);
        let any_object = (vllm.json_object == Some(true)).then_some(Format::JsonObject);
        let asked = [
            ("response_format", response_format.transpose()?.flatten()),
            ("structured_outputs.json_object", any_object),
            schema("json_schema", self.json_schema)?,
            schema("guided_json", self.guided_json)?,
            schema("structured_outputs.json", vllm.json)?,
            ("grammar", grammar(self.grammar)),
            ("guided_grammar", grammar(self.guided_grammar)),
            ("structured_outputs.grammar", grammar(vllm.grammar)),
            ("guided_regex", self.guided_regex.map(Format::Regex)),
            ("structured_outputs.regex", vllm.regex.map(Format::Regex)),
            ("guided_choice", self.guided_choice.map(Format::Choice)),
            ("structured_outputs.choice", vllm.choice.map(Format::Choice)),
        ];
        Ok(asked.into_iter().filter_map(|(field, format)| Some((field, format?))).collect())
    }
}

impl ResponseFormat {
    pub fn format(self, field: &str) -> Result<Option<Format>, Failure> {
        let schema_field = if self.json_schema.is_some() { "json_schema.schema" } else { "schema" };
        let schema = self.json_schema.and_then(|holder| holder.schema).or(self.schema);
        let format = match self.r#type.as_deref() {
            None | Some("json_object") if schema.is_some() => Ok(schema.map(Format::JsonSchema)),
            None | Some("text") => Ok(None),
            Some("json_object") => Ok(Some(Format::JsonObject)),
            Some("json_schema") => required(schema_field, schema).map(Format::JsonSchema).map(Some),
            Some(other) => Err(not_one_of("type", "text, json_object or json_schema", other)),
        };
        format.map_err(|failure| inside(field, failure))
    }
}

fn schema_or_its_text(field: &str, schema: Value) -> Result<Format, Failure> {
    let Value::String(text) = schema else { return Ok(Format::JsonSchema(schema)) };
    check_value_count(field, [text.as_bytes()])?;
    let parsed = serde_json::from_str(&text).map(Format::JsonSchema);
    parsed.map_err(|error| Failure::invalid(field, format!("is not JSON: {error}")))
}
