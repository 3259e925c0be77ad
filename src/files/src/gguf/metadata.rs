//! The keys and values of a GGUF file.

use std::collections::HashMap;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

#[derive(Default)]
pub struct Metadata(pub(super) HashMap<String, Field>);

/// Arrays are not JSON, because a vocabulary would take several times the memory.
pub(super) enum Field {
    Single(Value),
    /// Booleans in an array are 0 and 1.
    Numbers(Vec<f64>),
    Texts(Vec<String>),
}

impl Metadata {
    /// Reads a value that is no array.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = match self.0.get(key) {
            None => return Ok(None),
            Some(Field::Single(value)) => T::deserialize(value).map_err(anyhow::Error::new),
            Some(_) => Err(anyhow::anyhow!("it is an array")),
        };
        value.map(Some).with_context(|| format!("the GGUF file's {key} is not valid"))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.with_context(|| format!("the GGUF file has no {key}"))
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub fn numbers(&self, key: &str) -> Option<&[f64]> {
        if let Field::Numbers(numbers) = self.0.get(key)? { Some(numbers) } else { None }
    }

    pub fn texts(&self, key: &str) -> Option<&[String]> {
        if let Field::Texts(texts) = self.0.get(key)? { Some(texts) } else { None }
    }
}

impl Field {
    /// Writers differ in the types that they use, so any whole number counts as an integer.
    pub(super) fn number(number: f64) -> Self {
        let whole = number as i64;
        Self::Single(if whole as f64 == number { whole.into() } else { number.into() })
    }
}
