//! Words as every chat dialect sends them: a string, or a list of typed parts.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{TextOrList, each, required};
use crate::request::Failure;

pub type Text = TextOrList<Vec<TextPart>>;

#[derive(Deserialize, JsonSchema)]
pub struct TextPart {
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
}

impl Text {
    pub fn join(self, field: &str) -> Result<String, Failure> {
        match self {
            Self::Text(text) => Ok(text),
            Self::List(parts) => Ok(each(field, parts, TextPart::words)?.join("\n")),
        }
    }
}

impl TextPart {
    fn words(self) -> Result<String, Failure> {
        match self.r#type.as_str() {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                required("text", self.text)
            }
            "refusal" => required("refusal", self.refusal),
            other => {
                Err(Failure::invalid("type", format!("only text parts are supported, not {other}")))
            }
        }
    }
}

pub fn append_line(text: &mut String, line: &str) {
    if !text.is_empty() && !line.is_empty() {
        text.push('\n');
    }
    text.push_str(line);
}
