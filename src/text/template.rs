//! A model's own Jinja chat template, rendered as transformers renders it.

use std::collections::BTreeMap;

use anyhow::Context;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind, Value, context};

use super::tojson::tojson;
use crate::request::{Failure, Message, Role};

const NAME: &str = "chat_template";

/// Instructions for one rendering: far above real use, yet a runaway loop ends.
const FUEL: u64 = 20_000_000;

pub struct ChatTemplate {
    environment: Environment<'static>,
    knows_developer_role: bool,
}

impl ChatTemplate {
    /// `special_tokens` become variables, such as `bos_token`.
    pub fn compile(source: &str, special_tokens: BTreeMap<String, String>) -> anyhow::Result<Self> {
        let mut environment = python_environment()?;
        for (name, token) in special_tokens {
            environment.add_global(name, token);
        }
        // Python's Jinja reads every line ending as "\n".
        let source = without_generation_tags(&source.replace("\r\n", "\n"));
        let knows_developer_role =
            source.contains("'developer'") || source.contains("\"developer\"");
        environment
            .add_template_owned(NAME, source)
            .context("this model's chat template does not compile")?;
        Ok(Self { environment, knows_developer_role })
    }

    /// The prompt that asks for the assistant's next turn.
    pub fn render(&self, mut messages: Vec<Message>) -> Result<String, Failure> {
        for message in &mut messages {
            // Many templates skip a role that they do not know, without a word.
            if message.role == Role::Developer && !self.knows_developer_role {
                message.role = Role::System;
            }
        }
        let variables = context! {
            messages => Value::from(Serde(messages)),
            add_generation_prompt => true,
            tools => (),
            documents => (),
        };
        let rendered = self.environment.get_template(NAME).and_then(|chat| chat.render(variables));
        rendered.map_err(|error| {
            Failure::invalid("messages", format!("refused by the chat template: {error}"))
        })
    }
}

fn python_environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    // Templates write `tools is iterable` to ask whether there are any.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    Ok(environment)
}

fn raise_exception(message: String) -> Result<String, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

/// `{% generation %}` marks the assistant's text for training. An `if` that always holds renders
/// the same, whitespace control included.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |after_opening: &str| {
        let tag = after_opening.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+']).trim() {
            "generation" => after_opening.replacen("generation", "if true", 1),
            "endgeneration" => after_opening.replacen("endgeneration", "endif", 1),
            _ => after_opening.to_owned(),
        }
    };
    source.split_inclusive("{%").map(rewrite).collect()
}
