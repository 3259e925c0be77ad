//! Translates each kind of output format to a grammar.

use anyhow::{Result, ensure};
use llguidance::api::GrammarWithLexer;
use serde_json::{Value, json};

use super::gbnf;
use super::lark::literal;
use super::schema::{self, Steps, Use};
use crate::request::Format;
use crate::text::Tokenizer;

/// Enough whitespace for any JSON layout, but bounded so that a model cannot fill its reply with
/// it.
const JSON_WHITESPACE: &str = r" |\n[ \t]{0,32}";

/// The time to compile a regex can grow with the square of its length.
const MAX_REGEX_BYTES: usize = 16 << 10;

pub fn size(format: &Format) -> usize {
    match format {
        Format::JsonObject => 0,
        Format::JsonSchema(schema) => schema.to_string().len(),
        Format::Regex(source) | Format::Grammar(source) => source.len(),
        Format::Choice(choices) => choices.iter().map(|choice| literal(choice).len()).sum(),
    }
}

/// The format with its schema in the keywords that llguidance enforces.
pub fn rewritten(format: &Format, steps: &Steps) -> Result<Format> {
    match format {
        Format::JsonSchema(schema) => {
            schema::rewrite(schema, Use::Format, steps).map(Format::JsonSchema)
        }
        other => Ok(other.clone()),
    }
}

pub fn grammar(format: &Format, tokenizer: &Tokenizer) -> Result<GrammarWithLexer> {
    Ok(match format {
        Format::JsonObject => json_schema(json!({"type": "object"})),
        Format::JsonSchema(schema) => json_schema(schema.clone()),
        Format::Regex(pattern) => {
            let bytes = pattern.len();
            ensure!(bytes <= MAX_REGEX_BYTES, "{bytes} bytes, but the limit is {MAX_REGEX_BYTES}");
            GrammarWithLexer::from_regex(pattern)
        }
        Format::Choice(choices) => {
            ensure!(!choices.is_empty(), "there must be at least one choice");
            let choices: Vec<_> = choices.iter().map(|choice| literal(choice)).collect();
            GrammarWithLexer::from_lark(format!("start: CHOICE\nCHOICE: {}", choices.join(" | ")))
        }
        Format::Grammar(source) if gbnf::is_gbnf(source) => {
            GrammarWithLexer::from_lark(gbnf::to_lark(source, &|name| tokenizer.id_of(name))?)
        }
        Format::Grammar(source) => GrammarWithLexer::from_lark(source.clone()),
    })
}

/// `schema` has been rewritten.
pub fn json_schema(mut schema: Value) -> GrammarWithLexer {
    if schema == true {
        schema = json!({});
    }
    if let Some(keywords) = schema.as_object_mut() {
        let options = json!({"whitespace_pattern": JSON_WHITESPACE});
        keywords.entry("x-guidance").or_insert(options);
    }
    GrammarWithLexer::from_json_schema(schema)
}
