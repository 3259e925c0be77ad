//! Reads a table of the config file as flags. clap then checks their values, so a key and its flag
//! cannot disagree.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Error, Result};
use clap::{Arg, ArgAction, Args, Command};
use serde_json::Value;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::cli::flags::{self, Flag};
use crate::cli::mistakes;
use slabserve_frontend::service::near_miss;
use slabserve_frontend::toml_file::TomlFile;

/// A key of a table, and its value.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub file: &'a TomlFile,
    pub key: &'a str,
    pub offset: usize,
    pub value: &'a DeValue<'a>,
}

/// In the order of the file.
pub fn entries<'a>(file: &'a TomlFile, table: &'a DeTable<'a>) -> Vec<Entry<'a>> {
    let mut entries = Vec::from_iter(table.iter().map(|(key, value)| Entry {
        file,
        key: key.get_ref(),
        offset: key.span().start,
        value: value.get_ref(),
    }));
    entries.sort_by_key(|entry| entry.offset);
    entries
}

impl<'a> Entry<'a> {
    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        self.file.error(self.offset, problem)
    }

    pub fn must_be(&self, wanted: &str) -> Error {
        self.error(format!("{} must be {wanted}", self.key.escape_debug()))
    }

    /// Makes `max_queue`, `max-queue` and `MAX_QUEUE` equal.
    pub fn name(&self) -> String {
        self.key.to_lowercase().replace('_', "-")
    }

    pub fn table(&self, wanted: &str) -> Result<Vec<Entry<'a>>> {
        Ok(entries(self.file, self.value.as_table().ok_or_else(|| self.must_be(wanted))?))
    }

    /// A lone value counts as a list of one.
    pub fn items(&self) -> Vec<Entry<'a>> {
        let item =
            |it: &'a Spanned<_>| Self { offset: it.span().start, value: it.get_ref(), ..*self };
        self.value.as_array().map_or(vec![*self], |items| items.iter().map(item).collect())
    }

    pub fn number(&self) -> Option<f64> {
        json(self.value)?.as_f64()
    }

    /// A path is relative to the file.
    pub fn path(&self, text: &str) -> PathBuf {
        match (text.strip_prefix("~/"), std::env::home_dir()) {
            (Some(rest), Some(home)) => home.join(rest),
            _ => self.file.path.parent().unwrap_or(Path::new("")).join(text),
        }
    }

    pub fn unknown(&self, known: &[&str]) -> Error {
        let key = self.key;
        self.error(match near_miss(key, known) {
            Some(known) => {
                format!("unknown key {key:?}: did you mean {}?", known.replace('-', "_"))
            }
            None if self.value.is_table() => {
                format!(
                    "unknown table {key:?}. A name that has a dot needs quotes: [models.\"a.b\"]"
                )
            }
            None => format!("unknown key {key:?}"),
        })
    }

    /// Adds this entry to the flags of its table, which also has `other_keys`.
    pub fn add_flag(
        &self,
        command: &Command,
        other_keys: &[&str],
        flags: &mut Vec<Flag>,
    ) -> Result<()> {
        let Some(arg) = flags::find(command, &self.name()) else {
            let known = command.get_arguments().filter_map(Arg::get_long);
            return Err(self.unknown(&Vec::from_iter(other_keys.iter().copied().chain(known))));
        };
        let name = arg.get_long().expect("it was found by that").to_owned();
        if flags.iter().any(|flag| flag.name == name) {
            return Err(self.error(format!("{} is set twice", name.replace('-', "_"))));
        }
        let values = match arg.get_action() {
            ArgAction::SetTrue => {
                let is_on = self.value.as_bool().ok_or_else(|| self.must_be("true or false"))?;
                Vec::from_iter(is_on.then_some(None))
            }
            ArgAction::Append => {
                self.items().iter().map(|it| it.flag_value(arg).map(Some)).collect::<Result<_>>()?
            }
            _ => vec![Some(self.flag_value(arg)?)],
        };
        flags.push(Flag { name, values, offset: Some(self.offset) });
        Ok(())
    }

    fn flag_value(&self, arg: &Arg) -> Result<OsString> {
        let kind =
            arg.get_value_names().and_then(|names| names.first()).map_or("", |it| it.as_str());
        let Some(text) = self.value.as_str() else {
            let takes_json = matches!(kind, "JSON" | "BIAS");
            let value = json(self.value).filter(|it| takes_json || it.is_number());
            return Ok(value
                .ok_or_else(|| self.must_be("a string or a number"))?
                .to_string()
                .into());
        };
        Ok(match kind {
            // `--hf-file` names a file on the hub.
            "FILE" | "DIR" if arg.get_long() != Some("hf-file") => self.path(text).into(),
            // Anything else may be a hub id.
            "MODEL" if text.starts_with(['.', '~']) || self.path(text).exists() => {
                self.path(text).into()
            }
            _ if kind.starts_with("[NAME=]DIR") => {
                let (name, dir) = text.split_at(text.find('=').map_or(0, |at| at + 1));
                [name.into(), self.path(dir).into_os_string()].into_iter().collect()
            }
            _ => {
                let words = arg.get_possible_values();
                let word = words.iter().find(|word| word.matches(text, true));
                word.map_or(text, |word| word.get_name()).into()
            }
        })
    }
}

/// Parses `flags`. An error names the line of the flag at fault, or else that of `table`.
pub fn parse<T: Args>(file: &TomlFile, table: usize, flags: &[Flag]) -> Result<T> {
    flags::parse(flags).map_err(|error| {
        // clap's first paragraph has the cause, and the rest is about the command line.
        let message = error.to_string();
        let cause = message.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        let mut problem = Vec::from_iter(cause.split_whitespace()).join(" ");
        problem.extend(mistakes::number_tip(&error).map(|tip| format!(": {tip}")));
        blame(file, table, flags, &problem)
    })
}

/// Puts a problem on the line of the last flag that it names, or else on that of `table`.
pub fn blame(file: &TomlFile, table: usize, flags: &[Flag], problem: &str) -> Error {
    let is_named = |flag: &&Flag| {
        let spellings = [format!("--{}", flag.name), format!("{}:", flag.key())];
        problem.split([' ', '\'']).any(|word| spellings.iter().any(|it| it == word))
    };
    let offsets = flags.iter().filter(is_named).filter_map(|flag| flag.offset);
    file.error(offsets.max().unwrap_or(table), problem)
}

fn json(value: &DeValue) -> Option<Value> {
    Some(match value {
        DeValue::String(text) => text.as_ref().into(),
        DeValue::Integer(it) => i64::from_str_radix(it.as_str(), it.radix()).ok()?.into(),
        DeValue::Float(it) => serde_json::Number::from_f64(it.as_str().parse().ok()?)?.into(),
        DeValue::Boolean(it) => (*it).into(),
        DeValue::Datetime(_) => return None,
        DeValue::Array(items) => {
            items.iter().map(|it| json(it.get_ref())).collect::<Option<_>>()?
        }
        DeValue::Table(table) => {
            // A schema's properties are generated in the order in which they are written.
            let mut fields = Vec::from_iter(table.iter());
            fields.sort_by_key(|(key, _)| key.span().start);
            let mut object = serde_json::Map::new();
            for (key, value) in fields {
                object.insert(key.get_ref().to_string(), json(value.get_ref())?);
            }
            object.into()
        }
    })
}
