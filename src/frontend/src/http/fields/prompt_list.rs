//! OpenAI's field for raw text: a string, token ids, or a list of either.

use schemars::JsonSchema;
use serde::Deserialize;

use super::TextOrList;
use crate::request::{TokenId, Whole};

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be a list of token ids (0 or more), strings or id lists")]
pub enum PromptList {
    Tokens(#[schemars(with = "Vec<TokenId>")] Vec<Whole<TokenId>>),
    Texts(Vec<String>),
    TokenLists(#[schemars(with = "Vec<Vec<TokenId>>")] Vec<Vec<Whole<TokenId>>>),
}

impl TextOrList<PromptList> {
    pub fn into_prompts<P>(
        self,
        of_text: fn(String) -> P,
        of_ids: fn(Vec<TokenId>) -> P,
    ) -> Vec<P> {
        let of_ids =
            |ids: Vec<Whole<TokenId>>| of_ids(ids.into_iter().map(|Whole(id)| id).collect());
        match self {
            Self::Text(text) => vec![of_text(text)],
            Self::List(PromptList::Tokens(ids)) => vec![of_ids(ids)],
            Self::List(PromptList::Texts(texts)) => texts.into_iter().map(of_text).collect(),
            Self::List(PromptList::TokenLists(lists)) => lists.into_iter().map(of_ids).collect(),
        }
    }
}
