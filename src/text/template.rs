//! A model's own Jinja chat template, rendered as transformers renders it.

use std::collections::BTreeMap;

use anyhow::Context;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind, Value, context};

use super::string_methods::call_python_method;
use super::tojson::tojson;
use crate::request::{Failure, Message, Role};

const NAME: &str = "chat_template";

/// Instructions for one rendering: far above real use, yet a runaway loop ends.
const FUEL: u64 = 20_000_000;

/// Stands in for a user's words. No real message starts with this private-use character.
const OTHER_WORDS: &str = "\u{e000}";

/// The prompt that asks for the assistant's next turn.
#[derive(Debug)]
pub struct RenderedChat {
    pub text: String,
    /// The bytes that another chat with the same system prompt would start with too.
    pub opening_bytes: usize,
    /// The bytes before the header of the reply, which the next turn may render differently.
    pub history_bytes: usize,
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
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
        let runnable = without_generation_tags(&source.replace("\r\n", "\n"));
        let knows_developer_role =
            source.contains("'developer'") || source.contains("\"developer\"");
        environment
            .add_template_owned(NAME, runnable)
            .context("the chat template does not compile")?;
        Ok(Self { environment, source: source.to_owned(), knows_developer_role })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Templates mark no boundaries, so those are found by rendering two variants of the chat and
    /// seeing where each departs from it. A variant that the template refuses shares no bytes.
    pub fn render(&self, mut messages: Vec<Message>) -> Result<RenderedChat, Failure> {
        for message in &mut messages {
            // Many templates skip a role that they do not know, without a word.
            if message.role == Role::Developer && !self.knows_developer_role {
                message.role = Role::System;
            }
        }
        let other_chat = Value::from(Serde(turns(&with_other_user(&messages))));
        let chat = Value::from(Serde(turns(&messages)));
        let text = self.run(chat.clone(), true).map_err(|error| {
            Failure::invalid("messages", format!("refused by the chat template: {error}"))
        })?;
        let shared_with =
            |variant| self.run(variant, false).map_or("", |variant| common_prefix(&text, &variant));
        // Whitespace before the user's words may join their first token, which varies.
        let opening_bytes = shared_with(other_chat).trim_end().len();
        let history_bytes = shared_with(chat).len();
        Ok(RenderedChat { text, opening_bytes, history_bytes })
    }

    fn run(&self, messages: Value, add_generation_prompt: bool) -> Result<String, Error> {
        let variables = context! {
            messages,
            add_generation_prompt,
            tools => (),
            documents => (),
        };
        self.environment.get_template(NAME)?.render(variables)
    }
}

/// Templates test whether a key is present, so unset ones are left out.
fn turns(messages: &[Message]) -> Vec<serde_json::Value> {
    use serde_json::{Value, json};
    let turn = |message: &Message| {
        let calls = message.tool_calls.iter().map(|call| {
            let text = if call.arguments.is_empty() { "{}" } else { &call.arguments };
            let arguments = serde_json::from_str(text).map_or_else(|_| text.into(), Value::Object);
            let function = json!({"name": call.name, "arguments": arguments});
            json!({"id": call.id, "type": "function", "function": function})
        });
        let mut turn = json!({
            "role": message.role,
            "content": message.content,
            "name": message.name,
            "reasoning_content": message.reasoning,
            "thinking": message.reasoning,
            "tool_call_id": message.tool_call_id,
            "tool_calls": (!message.tool_calls.is_empty()).then(|| Vec::from_iter(calls)),
        });
        turn.as_object_mut().expect("it is an object").retain(|_, value| !value.is_null());
        turn
    };
    messages.iter().map(turn).collect()
}

/// The system prompt alone would not do: templates refuse it, or fold it into the user's turn.
fn with_other_user(messages: &[Message]) -> Vec<Message> {
    let system = messages.iter().take_while(|it| matches!(it.role, Role::System | Role::Developer));
    system.cloned().chain([Message::new(Role::User, OTHER_WORDS)]).collect()
}

fn common_prefix<'a>(text: &'a str, other: &str) -> &'a str {
    let equal = text.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
    &text[..text.floor_char_boundary(equal)]
}

fn python_environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(call_python_method);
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
