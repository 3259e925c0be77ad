//! What the model is asked to continue.

use super::{Chat, Piece, TokenId};

#[derive(Clone, Debug)]
pub enum Prompt {
    /// Raw text, which gets whatever special tokens the tokenizer adds, such as BOS.
    Text(String),
    /// Token ids, used exactly as given.
    Tokens(Vec<TokenId>),
    /// Text and token ids. It gets the tokenizer's special tokens only if it starts with text.
    Mixed(Vec<Piece>),
    /// A conversation, rendered by the model's chat template.
    Chat(Chat),
}

impl Prompt {
    pub fn has_media(&self) -> bool {
        matches!(self, Self::Chat(chat) if chat.has_media())
    }

    /// The field to name when the prompt is refused.
    pub fn field(&self) -> &'static str {
        match self {
            Self::Text(_) | Self::Tokens(_) | Self::Mixed(_) => "prompt",
            Self::Chat(_) => "messages",
        }
    }
}
