//! The `[tenants.NAME]` tables, of the tenants file and of the config file.

use std::collections::{BTreeSet, HashSet};
use std::num::{NonZeroU32, NonZeroU64};

use anyhow::{Result, ensure};
use toml::de::{DeTable, DeValue};

use super::near_miss::{TENANT_FIELDS, near_miss};
use super::rates::RateLimits;
use super::{KeyDigest, digest};
use crate::request::{ServiceClass, Share};
use crate::toml_file::TomlFile;

const MAX_NAME_BYTES: usize = 128;
const POSITIVE: &str = "a whole number, 1 or more";

#[derive(Default)]
pub struct Entry {
    pub name: String,
    pub keys: Vec<KeyDigest>,
    pub is_admin: bool,
    pub share: Share,
    pub class: ServiceClass,
    pub rates: RateLimits,
    pub tokens_per_day: Option<NonZeroU64>,
    pub models: Option<BTreeSet<String>>,
}

/// Adds the tenants of a file that holds nothing else.
pub fn read_tenants_file(file: &TomlFile, entries: &mut Vec<Entry>) -> Result<()> {
    let (document, before) = (file.parse()?, entries.len());
    for name in document.keys().filter(|name| name.get_ref() != "tenants") {
        unknown(file, name.span().start, name.get_ref(), &[&["tenants"], TENANT_FIELDS].concat())?;
    }
    read_tables(file, &document, entries)?;
    ensure!(
        entries.len() > before,
        "{}: it has no tenant: add [tenants.NAME] with keys = [\"...\"]",
        file.path.display()
    );
    Ok(())
}

pub fn read_tables(file: &TomlFile, document: &DeTable, entries: &mut Vec<Entry>) -> Result<()> {
    const EXPECTED: &str = "expected [tenants.NAME]";
    let Some(tenants) = document.get("tenants") else { return Ok(()) };
    let tables = tenants.get_ref().as_table();
    let mut seen_keys: HashSet<_> = entries.iter().flat_map(|it| &it.keys).copied().collect();
    let earlier_names: HashSet<_> = entries.iter().map(|it| it.name.clone()).collect();
    for (name, settings) in tables.ok_or_else(|| file.error(tenants.span().start, EXPECTED))? {
        let in_tenant = |problem: &str| file.error(name.span().start, problem);
        let mut entry = Entry::named(name.get_ref()).map_err(in_tenant)?;
        if earlier_names.contains(&entry.name) {
            return Err(in_tenant("this tenant is in the config file too"));
        }
        for (field, value) in settings.get_ref().as_table().ok_or_else(|| in_tenant(EXPECTED))? {
            let (start, keys_before) = (field.span().start, entry.keys.len());
            match entry.set(field.get_ref(), value.get_ref()) {
                Ok(true) => {}
                Ok(false) => unknown(file, start, field.get_ref(), TENANT_FIELDS)?,
                Err(wanted) => return Err(file.error(start, format!("{field} must be {wanted}"))),
            }
            let new_keys: HashSet<_> = entry.keys[keys_before..].iter().copied().collect();
            if !new_keys.into_iter().all(|key| seen_keys.insert(key)) {
                return Err(file.error(start, "a key is given twice"));
            }
        }
        if entry.keys.is_empty() {
            return Err(in_tenant("a tenant needs keys or key_sha256"));
        }
        entries.push(entry);
    }
    Ok(())
}

fn unknown(file: &TomlFile, offset: usize, field: &str, known: &[&str]) -> Result<()> {
    let problem = match near_miss(field, known) {
        Some(known) if known == field => format!("{known} is in the wrong table"),
        Some(known) => format!("unknown field {field:?}: did you mean {known}?"),
        None => {
            tracing::warn!("ignoring line {} of {}", file.line(offset), file.path.display());
            return Ok(());
        }
    };
    Err(file.error(offset, problem))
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
            "tokens_per_day" => {
                let tokens = whole(value).and_then(NonZeroU64::new);
                self.tokens_per_day = Some(tokens.ok_or(POSITIVE)?);
            }
            "models" => {
                let names = each_string(value, |name| Some(name.to_owned()));
                self.models = Some(names.ok_or("a list of names")?.into_iter().collect());
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// A lone string counts as a list of one.
fn each_string<T>(value: &DeValue, read: fn(&str) -> Option<T>) -> Option<Vec<T>> {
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

fn whole(value: &DeValue) -> Option<u64> {
    number(value).filter(|it| *it >= 0.0 && it.fract() == 0.0).map(|it| it as u64)
}

/// Parses a whole number. Larger ones saturate at `u32::MAX`, which is as good as no limit.
fn count(value: &DeValue) -> Option<u32> {
    whole(value).map(|it| it.try_into().unwrap_or(u32::MAX))
}

fn positive(value: &DeValue) -> Checked<NonZeroU32> {
    count(value).and_then(NonZeroU32::new).ok_or(POSITIVE)
}
