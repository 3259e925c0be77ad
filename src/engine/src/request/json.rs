//! Lenient JSON parsing, with error messages in JSON's terms and not Rust's.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, Error, Unexpected, Visitor};

use super::Failure;

/// A parsed value can take thirty times the room of its text, so a limit on bytes is not enough.
const MAX_VALUES: usize = 1 << 20;

/// An integer that may be written `40.0`, as by clients that have only one type of number.
pub struct Whole<T>(pub T);

/// Deserialises an optional [`Whole`], for use with `#[serde(default, deserialize_with)]`.
pub fn optional_whole<'de, D: Deserializer<'de>, T: TryFrom<i128>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    Ok(Option::deserialize(deserializer)?.map(|Whole(number)| number))
}

impl<'de, T: TryFrom<i128>> Deserialize<'de> for Whole<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(WholeVisitor(PhantomData)).map(Whole)
    }
}

struct WholeVisitor<T>(PhantomData<T>);

impl<T: TryFrom<i128>> Visitor<'_> for WholeVisitor<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a whole number")
    }

    fn visit_i128<E: Error>(self, number: i128) -> Result<T, E> {
        let is_unsigned = T::try_from(-1).is_err();
        let problem =
            if is_unsigned && number < 0 { "must be 0 or more" } else { "is out of range" };
        T::try_from(number).map_err(|_| E::custom(problem))
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<T, E> {
        self.visit_i128(number.into())
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<T, E> {
        self.visit_i128(number.into())
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<T, E> {
        if number.fract() != 0.0 {
            return Err(E::invalid_value(Unexpected::Float(number), &self));
        }
        self.visit_i128(number as i128)
    }
}

/// Explains why a field has the wrong shape. Serde's own message names Rust's types.
pub fn in_plain_words(error: &serde_json::Error) -> String {
    let message = error.to_string();
    let position = format!(" at line {} column {}", error.line(), error.column());
    let message = message.strip_suffix(&position).unwrap_or(&message);
    let mismatch = message.strip_prefix("invalid ").and_then(|it| it.rsplit_once(", expected "));
    let Some((found, wanted)) = mismatch else { return message.to_owned() };
    let wanted = match wanted {
        "f32" => "a number",
        "a boolean" => "true or false",
        "a sequence" => "a list",
        _ if wanted == "a map" || wanted.starts_with("struct ") => "an object",
        _ => wanted,
    };
    // Only a list of the wrong length has no colon.
    let found = match found.split_once(": ") {
        None | Some((_, "sequence")) => "a list",
        Some((_, "map")) => "an object",
        Some((_, scalar)) => ["boolean ", "integer ", "floating point ", "string "]
            .into_iter()
            .find_map(|kind| scalar.strip_prefix(kind))
            .map_or(scalar, |value| value.trim_matches('`')),
    };
    format!("must be {wanted}, not {found}")
}

/// Checks the total number of values in these JSON texts against the limit.
pub fn check_value_count<'a>(
    field: &str,
    texts: impl IntoIterator<Item = &'a [u8]>,
) -> Result<(), Failure> {
    let values: usize = texts.into_iter().map(count_values).sum();
    if values > MAX_VALUES {
        let problem = format!("{values} JSON values, but the limit is {MAX_VALUES}");
        return Err(Failure::invalid(field, problem));
    }
    Ok(())
}

/// Every item of a list or an object follows a comma or an opening bracket.
fn count_values(json: &[u8]) -> usize {
    let (mut values, mut in_string) = (0, false);
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b',' | b'[' | b'{' if !in_string => values += 1,
            _ => {}
        }
    }
    values
}
