//! The flags that shape a reply, and the chat template. On `serve` they are defaults for requests.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::{PathBufValueParser, TypedValueParser};
use serde_json::{Map, Value};

use slabserve_frontend::request::{Format, SamplingOptions};
use slabserve_frontend::service::Settings;

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Replies")]
pub struct ReplyFlags {
    /// Longest reply, in tokens; -1 is no limit
    #[arg(short, long, visible_alias = "max-tokens", value_name = "N", default_value_t = -1)]
    #[arg(allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    n_predict: i64,

    /// End the reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,

    /// Go on past the model's end-of-reply token
    #[arg(long)]
    ignore_eos: bool,

    #[command(flatten)]
    format: FormatFlags,

    /// Jinja source to use in place of the model's chat template
    #[arg(long, value_name = "JINJA", value_parser = jinja, conflicts_with = "chat_template_file")]
    chat_template: Option<String>,

    /// A file of Jinja to use in place of the model's chat template
    #[arg(long, value_name = "FILE", value_parser = text_file())]
    chat_template_file: Option<String>,

    /// Variables for the template, such as `{"enable_thinking": false}`; may be repeated
    #[arg(long, value_name = "JSON", value_parser = json::<Map<String, Value>>)]
    chat_template_kwargs: Vec<Map<String, Value>>,

    #[command(flatten, next_help_heading = "Sampling")]
    pub sampling: SamplingOptions,
}

#[derive(Clone, Debug, clap::Args)]
#[group(multiple = false)]
struct FormatFlags {
    /// The answer must be JSON that matches this schema
    #[arg(short, long, value_name = "JSON", value_parser = json::<Value>)]
    json_schema: Option<Value>,

    /// The answer must be JSON that matches the schema in this file
    #[arg(long, value_name = "FILE", value_parser = text_file().try_map(|it| json::<Value>(&it)))]
    json_schema_file: Option<Value>,

    /// The answer must match this GBNF or Lark grammar
    #[arg(long)]
    grammar: Option<String>,

    /// The answer must match the GBNF or Lark grammar in this file
    #[arg(long, value_name = "FILE", value_parser = text_file())]
    grammar_file: Option<String>,

    /// The answer must match this regular expression
    #[arg(long, allow_hyphen_values = true)]
    regex: Option<String>,

    /// The answer must be one of these; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    choice: Vec<String>,
}

impl ReplyFlags {
    pub fn template(&self) -> Option<String> {
        self.chat_template.clone().or_else(|| self.chat_template_file.clone())
    }

    pub fn into_settings(self, model_name: String) -> Settings {
        Settings {
            model_name,
            sampling: self.sampling,
            max_tokens: self.n_predict.try_into().ok(),
            stop: self.stop,
            ignore_eos: self.ignore_eos,
            format: self.format.chosen(),
            template_variables: self.chat_template_kwargs.into_iter().flatten().collect(),
            ..Settings::default()
        }
    }
}

impl FormatFlags {
    fn chosen(self) -> Option<Format> {
        (self.json_schema.or(self.json_schema_file).map(Format::JsonSchema))
            .or(self.grammar.or(self.grammar_file).map(Format::Grammar))
            .or(self.regex.map(Format::Regex))
            .or((!self.choice.is_empty()).then_some(Format::Choice(self.choice)))
    }
}

/// Reads the file that a flag names, whichever editor saved it.
fn text_file() -> impl TypedValueParser<Value = String> {
    PathBufValueParser::new().try_map(|path: PathBuf| {
        let text = std::fs::read_to_string(path)?;
        std::io::Result::Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
    })
}

fn json<T: serde::de::DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text)
}

/// llama-server also takes a name, such as `chatml`, which as Jinja would be the whole prompt.
fn jinja(source: &str) -> Result<String> {
    ensure!(
        source.contains("{{"),
        "there are no built-in templates: leave this out for the model's own, or use \
         --chat-template-file"
    );
    Ok(source.into())
}
