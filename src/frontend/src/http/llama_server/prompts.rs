//! The many shapes of `/completion`'s `prompt`.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::request::{Failure, Piece, TokenId, Whole};
use crate::text::Vocabulary;

// This type is not recursive, because serde copies all that is inside an untagged value at every
// level.
pub type RawPrompt = OneOrList<OneOrList<WirePiece>>;

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be text, a list of text and token ids, or a list of prompts")]
#[schemars(inline)]
pub enum OneOrList<T> {
    // This variant comes first, or a list of prompts would be read as one prompt.
    List(Vec<T>),
    One(T),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum WirePiece {
    Text(String),
    Token(#[schemars(with = "TokenId")] Whole<TokenId>),
    Object { prompt_string: String, multimodal_data: Option<Vec<String>> },
}

impl RawPrompt {
    /// A list that holds a token id is one prompt. Any other list is a list of prompts.
    pub fn into_prompts(self) -> Result<Vec<Vec<Piece>>, Failure> {
        let items = self.into_list();
        let is_token = |item: &_| matches!(item, OneOrList::One(WirePiece::Token(_)));
        if !items.is_empty() && !items.iter().any(is_token) {
            let pieces = |item: OneOrList<_>| item.into_list().into_iter().map(WirePiece::convert);
            return items.into_iter().map(|item| pieces(item).collect()).collect();
        }
        let pieces = items.into_iter().map(|item| match item {
            OneOrList::One(piece) => piece.convert(),
            OneOrList::List(_) => {
                Err(Failure::invalid("prompt", "one prompt may hold only text and token ids"))
            }
        });
        Ok(vec![pieces.collect::<Result<_, _>>()?])
    }
}

impl<T> OneOrList<T> {
    fn into_list(self) -> Vec<T> {
        match self {
            Self::List(items) => items,
            Self::One(item) => vec![item],
        }
    }
}

impl WirePiece {
    fn convert(self) -> Result<Piece, Failure> {
        match self {
            Self::Token(Whole(id)) => Ok(Piece::Token(id)),
            Self::Object { multimodal_data: Some(media), .. } if !media.is_empty() => {
                Err(Failure::invalid("prompt.multimodal_data", "only text is supported"))
            }
            Self::Text(text) | Self::Object { prompt_string: text, .. } => Ok(Piece::Text(text)),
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
