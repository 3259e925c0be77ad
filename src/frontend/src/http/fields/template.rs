//! The fields that control how a conversation is rendered, whichever API its messages came in.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::request::{Chat, ChatEnding, Failure, Message};

#[derive(Deserialize, JsonSchema)]
pub struct TemplateFields {
    /// Variables for the chat template, such as `enable_thinking`
    chat_template_kwargs: Option<Map<String, Value>>,
    /// A variable for the chat template; `none` sets `enable_thinking` to false instead
    reasoning_effort: Option<String>,
    /// False ends the prompt after the last message
    add_generation_prompt: Option<bool>,
    /// The reply continues the last message
    continue_final_message: Option<bool>,
    /// False allows one call at most
    parallel_tool_calls: Option<bool>,
}

impl TemplateFields {
    /// Builds a chat without tools.
    pub fn chat(self, messages: Vec<Message>) -> Result<Chat, Failure> {
        let mut chat = Chat {
            messages,
            ending: self.ending()?,
            single_call: self.parallel_tool_calls == Some(false),
            template_variables: self.chat_template_kwargs.unwrap_or_default(),
            ..Chat::default()
        };
        set_reasoning_effort(&mut chat, self.reasoning_effort);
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

/// Passes the effort to the template, unless `chat_template_kwargs` sets it. Templates know `none`
/// by another name, or not at all.
pub fn set_reasoning_effort(chat: &mut Chat, effort: Option<String>) {
    let (variable, value) = match effort.as_deref() {
        None | Some("") => return,
        Some("none") => ("enable_thinking", false.into()),
        Some(effort) => ("reasoning_effort", effort.into()),
    };
    chat.template_variables.entry(variable).or_insert(value);
}
