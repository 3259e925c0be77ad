//! A field that is either a string or a list.
//!
//! `#[serde(untagged)]` would copy a large prompt twice and lose the path to a bad list item.

use std::fmt;
use std::marker::PhantomData;

use schemars::JsonSchema;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};

#[derive(JsonSchema)]
#[schemars(untagged, inline)]
pub enum TextOrList<L> {
    Text(String),
    List(L),
}

impl<'de, L: Deserialize<'de>> Deserialize<'de> for TextOrList<L> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(EitherShape(PhantomData))
    }
}

struct EitherShape<L>(PhantomData<L>);

impl<'de, L: Deserialize<'de>> Visitor<'de> for EitherShape<L> {
    type Value = TextOrList<L>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string or a list")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(TextOrList::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
        L::deserialize(SeqAccessDeserializer::new(items)).map(TextOrList::List)
    }
}
