//! Reads a field that tools spell in several ways.

use anyhow::{Context, Result, bail};
use serde_json::Value;

/// The first of `keys` that is given, with its value.
fn given<'a>(fields: &'a Value, keys: &[&'a str]) -> Option<(&'a str, &'a Value)> {
    keys.iter().map(|&key| (key, &fields[key])).find(|(_, value)| !value.is_null())
}

pub fn number(fields: &Value, keys: &[&str], usual: usize) -> Result<usize> {
    let Some((key, value)) = given(fields, keys) else { return Ok(usual) };
    value.as_u64().map(|it| it as usize).with_context(|| format!("{key} is {value}"))
}

/// Tools differ in letter case, so the result is in lower case.
pub fn word(fields: &Value, keys: &[&str]) -> Result<Option<String>> {
    let Some((key, value)) = given(fields, keys) else { return Ok(None) };
    value.as_str().map(|it| Some(it.to_lowercase())).with_context(|| format!("{key} is {value}"))
}

/// The first of `allowed` is the default.
pub fn one_of(fields: &Value, keys: &[&str], allowed: &[&str]) -> Result<String> {
    let word = word(fields, keys)?.unwrap_or(allowed[0].into());
    if let Some((key, value)) = given(fields, keys).filter(|_| !allowed.contains(&&*word)) {
        bail!("{key} is {value}; what works is {}", allowed.join(", "));
    }
    Ok(word)
}
