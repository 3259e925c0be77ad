//! The tenants file. Its errors name a line and never quote it, because it may hold a key.

use std::collections::HashSet;
use std::num::NonZeroU32;

use anyhow::{Result, anyhow, ensure};
use toml::de::{DeTable, DeValue};

use super::near_miss::{TENANT_FIELDS, near_miss};
use super::rates::RateLimits;
use super::{KeyDigest, digest};
use crate::request::{ServiceClass, Share};

const MAX_NAME_BYTES: usize = 128;

#[derive(Default)]
pub struct Entry {
    pub name: String,
    pub keys: Vec<KeyDigest>,
    pub is_admin: bool,
    pub share: Share,
    pub class: ServiceClass,
    pub rates: RateLimits,
}

pub fn parse(text: &str) -> Result<Vec<Entry>> {
    let line = |offset: usize| text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
    let at = |offset, problem: &str| anyhow!("line {}: {problem}", line(offset));
    let document = DeTable::parse(text);
    let document = document.map_err(|it| at(it.span().map_or(0, |it| it.start), it.message()))?;
    let tenants = document.get_ref().get("tenants").and_then(|it| it.get_ref().as_table());

    let unknown = |offset, field: &str, known: &[&'static str]| match near_miss(field, known) {
        Some(known) if known == field => Err(at(offset, &format!("{known} is in the wrong table"))),
        Some(known) => Err(at(offset, &format!("unknown field {field:?}: did you mean {known}?"))),
        None => {
            tracing::warn!("ignoring line {} of the tenants file", line(offset));
            Ok(())
        }
    };
    for name in document.get_ref().keys().filter(|name| name.get_ref() != "tenants") {
        unknown(name.span().start, name.get_ref(), &[&["tenants"], TENANT_FIELDS].concat())?;
    }

    let (mut entries, mut seen_keys) = (Vec::new(), HashSet::new());
    for (name, settings) in tenants.into_iter().flatten() {
        let in_tenant = |problem: &str| at(name.span().start, problem);
        let settings = settings.get_ref().as_table();
        let mut entry = Entry::named(name.get_ref()).map_err(in_tenant)?;
        for (field, value) in settings.ok_or_else(|| in_tenant("expected [tenants.NAME]"))? {
            let (start, keys_before) = (field.span().start, entry.keys.len());
            match entry.set(field.get_ref(), value.get_ref()) {
                Ok(true) => {}
                Ok(false) => unknown(start, field.get_ref(), TENANT_FIELDS)?,
                Err(wanted) => return Err(at(start, &format!("{field} must be {wanted}"))),
            }
            let new_keys: HashSet<_> = entry.keys[keys_before..].iter().copied().collect();
            if !new_keys.into_iter().all(|key| seen_keys.insert(key)) {
                return Err(at(start, "a key is given twice"));
            }
        }
        if entry.keys.is_empty() {
            return Err(in_tenant("a tenant needs keys or key_sha256"));
        }
        entries.push(entry);
    }
    ensure!(!entries.is_empty(), "it has no tenant: add [tenants.NAME] with keys = [\"...\"]");
    Ok(entries)
}

/// The error describes the value that was expected.
type Checked<T> = Result<T, &'static str>;

impl Entry {
    fn named(name: &str) -> Checked<Self> {
        let is_plain =
            (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control);
        let entry = is_plain.then(|| Self { name: name.into(), ..Self::default() });
        entry.ok_or("a name must be 1 to 128 bytes, with no control character")
    }

    /// Sets a field, and returns whether the field is known.
    fn set(&mut self, field: &str, value: &DeValue) -> Checked<bool> {
        const KEYS: &str = "a list of strings of visible ASCII characters";
        const DIGESTS: &str = "a list of strings of 64 hexadecimal digits";
        match field {
            "keys" => self.keys.extend(each_string(value, key).ok_or(KEYS)?),
            "key_sha256" => self.keys.extend(each_string(value, from_hex).ok_or(DIGESTS)?),
            "admin" => self.is_admin = value.as_bool().ok_or("true or false")?,
            "class" => {
                self.class = match value.as_str().map(str::to_ascii_lowercase).as_deref() {
                    Some("foreground") => ServiceClass::Foreground,
                    Some("background") => ServiceClass::Background,
                    _ => return Err("\"foreground\" or \"background\""),
                };
            }
            "weight" => {
                let weight = number(value).filter(|weight| (0.001..=1e6).contains(weight));
                self.share.weight = weight.ok_or("a number from 0.001 to 1000000")?;
            }
            "max_concurrent" => self.share.max_running = positive(value)?.get() as usize,
            "max_queued" => {
                self.share.max_waiting = count(value).ok_or("a whole number, 0 or more")? as usize;
            }
            "requests_per_minute" => self.rates.requests = Some(positive(value)?),
            "tokens_per_minute" => self.rates.tokens = Some(positive(value)?),
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// A lone string counts as a list of one.
fn each_string(value: &DeValue, read: fn(&str) -> Option<KeyDigest>) -> Option<Vec<KeyDigest>> {
    match value.as_array() {
        Some(items) => items.iter().map(|item| read(item.get_ref().as_str()?)).collect(),
        None => Some(vec![read(value.as_str()?)?]),
    }
}

/// Hashes a key, and refuses one that an HTTP header could not carry.
fn key(text: &str) -> Option<KeyDigest> {
    let is_visible = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
    is_visible.then(|| digest(text.as_bytes()))
}

fn from_hex(text: &str) -> Option<KeyDigest> {
    let mut bytes = KeyDigest::default();
    const_hex::decode_to_slice(text, &mut bytes).ok().map(|()| bytes)
}

fn number(value: &DeValue) -> Option<f64> {
    match value {
        DeValue::Integer(it) => {
            i64::from_str_radix(it.as_str(), it.radix()).ok().map(|it| it as f64)
        }
        DeValue::Float(it) => it.as_str().parse().ok(),
        _ => None,
    }
}

/// Parses a whole number. Larger ones saturate at `u32::MAX`, which is as good as no limit.
fn count(value: &DeValue) -> Option<u32> {
    number(value).filter(|it| *it >= 0.0 && it.fract() == 0.0).map(|it| it as u32)
}

fn positive(value: &DeValue) -> Checked<NonZeroU32> {
    count(value).and_then(NonZeroU32::new).ok_or("a whole number, 1 or more")
}
