//! A request body, split once into its fields, so that each type parses only its own.

use std::fmt;

use serde::de::value::MapDeserializer;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};
use serde_json::value::RawValue;
use serde_path_to_error::Segment;

use crate::request::{Failure, check_value_count, in_plain_words};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct JsonBody<'a> {
    text: &'a [u8],
    fields: Fields<'a>,
}

impl<'a> JsonBody<'a> {
    /// Fails unless `bytes` are a JSON object that can be parsed in bounded memory.
    pub fn split(bytes: &'a [u8]) -> Result<Self, Failure> {
        check_value_count("body", [bytes])?;
        let text = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes);
        Ok(Self { text, fields: parse_whole(text)? })
    }

    /// Reads the fields that `T` knows and never looks at the rest. Several types each read their
    /// own, because under `#[serde(flatten)]` an error no longer knows its field.
    pub fn parse<T: Deserialize<'a>>(&self) -> Result<T, Failure> {
        // Only the whole text gives an error its position, so a refused body takes one more pass.
        T::deserialize(&self.fields).or_else(|_| parse_whole(self.text))
    }

    pub fn size(&self) -> usize {
        self.text.len()
    }

    /// The body's text, with the JSON that `parts` spell as the value of the field `name`.
    pub fn with_field(&self, name: &str, parts: &[&[u8]]) -> Vec<u8> {
        let key = |name: &str| serde_json::Value::from(name).to_string();
        let others = self.fields.0.iter().filter(|(other, _)| other != name);
        let others = others.map(|(other, value)| format!("{}:{value},", key(other)));
        let head = format!("{{{}{}:", String::from_iter(others), key(name));
        [&[head.as_bytes()], parts, &[b"}"]].concat().concat()
    }

    /// Returns a field's raw value: the last one, if the field is repeated.
    pub fn field(&self, name: &str) -> Option<&'a RawValue> {
        self.fields.0.iter().rfind(|(key, _)| key == name).map(|&(_, value)| value)
    }
}

fn parse_whole<'a, T: Deserialize<'a>>(text: &'a [u8]) -> Result<T, Failure> {
    let malformed = |error| Failure::invalid("body", format!("not valid JSON: {error}"));
    let mut json = serde_json::Deserializer::from_slice(text);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        let path = error.path();
        let is_named =
            path.iter().len() > 0 && !path.iter().any(|it| matches!(it, Segment::Unknown));
        let field = if is_named { path.to_string() } else { "body".into() };
        // Serde also calls some faults of one value syntax errors, such as the number `1e999`.
        let is_json = || serde_json::from_slice::<IgnoredAny>(text).is_ok();
        match error.into_inner() {
            error if error.is_data() || is_named && is_json() => {
                Failure::invalid(field, in_plain_words(&error))
            }
            error => malformed(error),
        }
    })?;
    json.end().map_err(malformed)?;
    Ok(value)
}

/// An object's fields in order. Repeats are kept, so that a struct can refuse them.
struct Fields<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(field) = map.next_entry()? {
            self.0.push(field);
        }
        Ok(self)
    }
}

impl<'de> Fields<'de> {
    fn visit_only<V: Visitor<'de>>(
        &self,
        is_wanted: impl Fn(&str) -> bool,
        visitor: V,
    ) -> serde_json::Result<V::Value> {
        let all = self.0.iter().map(|(key, value)| (key.as_str(), *value));
        visitor.visit_map(MapDeserializer::new(all.filter(|(key, _)| is_wanted(key))))
    }
}

impl<'de> Deserializer<'de> for &Fields<'de> {
    type Error = serde_json::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> serde_json::Result<V::Value> {
        self.visit_only(|_| true, visitor)
    }

    /// Hides the other fields, because skipping a value would scan it again.
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        known: &'static [&'static str],
        visitor: V,
    ) -> serde_json::Result<V::Value> {
        self.visit_only(|key| known.contains(&key), visitor)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option
        unit unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Deserialize)]
    struct Known {
        #[serde(alias = "b")]
        a: Vec<f32>,
    }

    fn parse(text: &str) -> Result<Known, String> {
        JsonBody::split(text.as_bytes()).and_then(|it| it.parse()).map_err(|it| it.to_string())
    }

    #[test]
    fn a_type_gets_its_fields_and_aliases_without_another_pass_over_the_text() {
        let body = JsonBody::split(br#"{"other": 1e999, "\u0062": [2]}"#).unwrap();
        assert_eq!(JsonBody { text: b"", ..body }.parse(), Ok(Known { a: vec![2.0] }));
    }

    #[test]
    fn an_error_names_its_field_or_its_place_in_the_whole_body() {
        for (text, error) in [
            ("[[1]]", "body: must be an object, not a list"),
            ("7", "body: must be an object, not 7"),
            (r#"{"a": [1, true]}"#, "a[1]: must be a number, not true"),
            (r#"{"a": [1e999]}"#, "a[0]: number out of range"),
            (r#"{"a": [], "a": []}"#, "body: duplicate field `a`"),
            (r#"{"a": []} x"#, "body: not valid JSON: trailing characters at line 1 column 11"),
        ] {
            assert_eq!(parse(text), Err(error.into()));
        }
    }
}
