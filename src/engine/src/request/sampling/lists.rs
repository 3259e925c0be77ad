//! The two sampling options that name tokens, as JSON and as flags. A flag may be repeated, so an
//! option holds several groups.

use std::collections::BTreeMap;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::request::{TokenId, in_plain_words};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be a string or a token id")]
pub enum Piece {
    Token(TokenId),
    Text(String),
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct Pieces(pub Vec<Piece>);

/// A string stands for each of its tokens. Negative infinity bans a token.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(from = "WireBiases")]
pub struct Biases(pub Vec<(Piece, f32)>);

#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
#[serde(expecting = "must map token ids or strings to a number or false, or list such pairs")]
enum WireBiases {
    Map(BTreeMap<String, Bias>),
    Pairs(Vec<(Piece, Bias)>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum Bias {
    Amount(f32),
    Allowed(bool),
}

pub fn as_one_group<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Option<Vec<T>>, D::Error> {
    Ok(Option::deserialize(deserializer)?.map(|group| vec![group]))
}

impl From<WireBiases> for Biases {
    fn from(wire: WireBiases) -> Self {
        let key = |key: String| key.parse().map_or(Piece::Text(key), Piece::Token);
        let pairs = match wire {
            WireBiases::Map(map) => map.into_iter().map(|(it, bias)| (key(it), bias)).collect(),
            WireBiases::Pairs(pairs) => pairs,
        };
        let amount = |bias| match bias {
            Bias::Amount(amount) => amount,
            Bias::Allowed(true) => 0.0,
            Bias::Allowed(false) => f32::NEG_INFINITY,
        };
        Self(pairs.into_iter().map(|(piece, bias)| (piece, amount(bias))).collect())
    }
}

impl FromStr for Biases {
    type Err = String;

    fn from_str(flag: &str) -> Result<Self, String> {
        if flag.starts_with(['{', '[']) {
            return serde_json::from_str(flag).map_err(|error| in_plain_words(&error));
        }
        let pair = flag.find(['+', '-']).and_then(|sign| {
            Some((Piece::Token(flag[..sign].parse().ok()?), flag[sign..].parse().ok()?))
        });
        pair.map(|pair| Self(vec![pair])).ok_or_else(|| "must be like 15043+1 or 15043-inf".into())
    }
}

impl FromStr for Pieces {
    type Err = std::convert::Infallible;

    fn from_str(flag: &str) -> Result<Self, Self::Err> {
        // A shell passes `\n` as two characters.
        let unescaped = || serde_json::from_str(&format!("\"{flag}\""));
        let one = || Self(vec![Piece::Text(unescaped().unwrap_or_else(|_| flag.to_owned()))]);
        Ok(match flag {
            "none" => Self(Vec::new()),
            _ => serde_json::from_str(flag).unwrap_or_else(|_| one()),
        })
    }
}
