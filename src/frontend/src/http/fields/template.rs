//! The fields that control how a conversation is rendered, whichever API its messages came in.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::ThinkingFields;
use super::billing_line::remove_billing_lines;
use crate::http::body::JsonBody;
use crate::request::{Chat, ChatEnding, Failure, Message};

#[derive(Deserialize, JsonSchema)]
pub struct TemplateFields {
    /// Variables for the chat template, such as `enable_thinking`
    chat_template_kwargs: Option<Map<String, Value>>,
    /// A variable for the chat template
    verbosity: Option<String>,
    /// False ends the prompt after the last message
    add_generation_prompt: Option<bool>,
    /// The reply continues the last message
    continue_final_message: Option<bool>,
    /// False allows one call at most
    parallel_tool_calls: Option<bool>,
}

impl TemplateFields {
    /// Builds a chat without tools.
    pub fn chat(body: &JsonBody, mut messages: Vec<Message>) -> Result<Chat, Failure> {
        let fields: Self = body.parse()?;
        remove_billing_lines(&mut messages);
        let mut chat = Chat {
            messages,
            ending: fields.ending()?,
            single_call: fields.parallel_tool_calls == Some(false),
            template_variables: fields.chat_template_kwargs.unwrap_or_default(),
            ..Chat::default()
        };
        if let Some(verbosity) = fields.verbosity {
            chat.template_variables.entry("verbosity").or_insert(verbosity.into());
        }
        body.parse::<ThinkingFields>()?.apply(&mut chat.template_variables)?;
        Ok(chat)
    }

    fn ending(&self) -> Result<ChatEnding, Failure> {
        match (self.continue_final_message, self.add_generation_prompt) {
            (Some(true), Some(true)) => Err(Failure::invalid(
                "continue_final_message",
                "conflicts with add_generation_prompt",
            )),
            (Some(true), _) => Ok(ChatEnding::LastWords),
            (_, Some(false)) => Ok(ChatEnding::LastTurn),
            _ => Ok(ChatEnding::ReplyHeader),
        }
    }
}
