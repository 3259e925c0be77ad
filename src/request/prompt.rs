//! What the model is asked to continue.

use serde::Serialize;

use super::{Failure, TokenId};

#[derive(Clone, Debug)]
pub enum Prompt {
    /// Gets whatever special tokens the tokenizer adds, such as BOS.
    Text(String),
    /// Used exactly as given.
    Tokens(Vec<TokenId>),
    /// Rendered by the model's chat template.
    Chat(Vec<Message>),
}

impl Prompt {
    /// The field to name when the prompt is refused.
    pub fn field(&self) -> &'static str {
        match self {
            Self::Text(_) | Self::Tokens(_) => "prompt",
            Self::Chat(_) => "messages",
        }
    }
}

/// One turn, serialised in the shape that chat templates expect.
#[derive(Clone, Debug, Serialize)]
pub struct Message {
    pub role: Role,
    pub content: String,
    /// Keys that only some templates read, such as `name` and `tool_calls`.
    #[serde(flatten)]
    pub details: serde_json::Map<String, serde_json::Value>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), details: serde_json::Map::new() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

impl Role {
    /// Reads the role of the message at `index`.
    pub fn of_message(index: usize, name: &str) -> Result<Self, Failure> {
        match name {
            "system" => Ok(Self::System),
            "developer" => Ok(Self::Developer),
            "user" => Ok(Self::User),
            "assistant" => Ok(Self::Assistant),
            "tool" => Ok(Self::Tool),
            _ => Err(Failure::invalid(
                format!("messages[{index}].role"),
                format!("must be system, developer, user, assistant or tool, not {name:?}"),
            )),
        }
    }
}
