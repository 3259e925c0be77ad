//! The many shapes of `/completion`'s `prompt`.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::request::{Failure, Piece, TokenId, Whole};
use crate::text::Vocabulary;

/// A list that holds a token id is one prompt. Any other list is a list of prompts
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be text, a list of text and token ids, or a list of prompts")]
pub enum RawPrompt {
    Text(String),
    Token(#[schemars(with = "TokenId")] Whole<TokenId>),
    List(Vec<RawPrompt>),
    Object { prompt_string: String, multimodal_data: Option<Vec<String>> },
}

impl RawPrompt {
    pub fn into_prompts(self) -> Result<Vec<Vec<Piece>>, Failure> {
        let is_token = |item: &Self| matches!(item, Self::Token(_));
        match self {
            Self::List(items) if !items.is_empty() && !items.iter().any(is_token) => {
                items.into_iter().map(Self::into_pieces).collect()
            }
            one => Ok(vec![one.into_pieces()?]),
        }
    }

    fn into_pieces(self) -> Result<Vec<Piece>, Failure> {
        match self {
            Self::List(items) => items.into_iter().map(Self::into_piece).collect(),
            one => Ok(vec![one.into_piece()?]),
        }
    }

    fn into_piece(self) -> Result<Piece, Failure> {
        match self {
            Self::Token(Whole(id)) => Ok(Piece::Token(id)),
            Self::Object { multimodal_data: Some(media), .. } if !media.is_empty() => {
                Err(Failure::invalid("prompt.multimodal_data", "only text is supported"))
            }
            Self::Text(text) | Self::Object { prompt_string: text, .. } => Ok(Piece::Text(text)),
            Self::List(_) => {
                Err(Failure::invalid("prompt", "one prompt may hold only text and token ids"))
            }
        }
    }
}

pub fn spell_out(prompt: &[Piece], vocabulary: &Vocabulary) -> String {
    let bytes = prompt.iter().map(|piece| match piece {
        Piece::Text(text) => text.as_bytes(),
        Piece::Token(id) => vocabulary.bytes(*id),
    });
    String::from_utf8_lossy(&bytes.collect::<Vec<_>>().concat()).into_owned()
}
