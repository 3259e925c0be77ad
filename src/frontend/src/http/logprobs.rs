//! A token's logprobs, in the shape that chat completions and llama-server share.

use schemars::JsonSchema;
use serde::Serialize;

use crate::request::{Candidate, TokenId, TokenLogprobs};

#[derive(Serialize, JsonSchema)]
pub struct Position {
    #[serde(flatten)]
    chosen: WireCandidate,
    top_logprobs: Vec<WireCandidate>,
}

#[derive(Serialize, JsonSchema)]
struct WireCandidate {
    id: TokenId,
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
}

pub fn positions(tokens: Vec<TokenLogprobs>) -> Option<Vec<Position>> {
    let position = |token: TokenLogprobs| Position {
        chosen: token.chosen.into(),
        top_logprobs: token.top.into_iter().map(WireCandidate::from).collect(),
    };
    (!tokens.is_empty()).then(|| tokens.into_iter().map(position).collect())
}

impl From<Candidate> for WireCandidate {
    fn from(Candidate { id, bytes, logprob }: Candidate) -> Self {
        Self { id, token: String::from_utf8_lossy(&bytes).into_owned(), logprob, bytes }
    }
}
