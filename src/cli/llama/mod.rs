//! Rewrites llama-server's and vLLM's flags and variables as slabserve's, before clap reads them.
//!
//! clap cannot do it: `-np` would be `-n p`. Start with `table.rs`.

mod key_variables;
mod row;
mod table;
#[cfg(test)]
mod tests;
mod vllm;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Context, Result, bail};
use clap::{Arg, Command};

use row::{Outcome, Row};

const TRANSLATED_COMMANDS: [&str; 5] = ["serve", "generate", "chat", "download", "estimate"];

#[derive(Default)]
pub struct Translation {
    /// The arguments, without the program's name.
    pub words: Vec<OsString>,
    /// The ignored flags, by name only, because a value may be a secret.
    pub ignored: Vec<String>,
    /// The flags that the command line set, which no variable may then set.
    given: BTreeSet<String>,
}

pub fn translate(
    program: &Command,
    mut words: VecDeque<OsString>,
    variables: &BTreeMap<String, OsString>,
) -> Result<Translation> {
    let name = match words.front().map(|first| first.to_string_lossy()) {
        Some(first) if !starts_options(program, &first) => words.pop_front().unwrap_or_default(),
        _ => "serve".into(),
    };
    let command = program.find_subcommand(&name);
    let mut translation = Translation::default();
    match command.filter(|it| TRANSLATED_COMMANDS.contains(&it.get_name())) {
        Some(command) => {
            translation.read_flags(command, words)?;
            if name == "serve" {
                translation.read_variables(variables)?;
                translation.read_key_variables(variables)?;
            }
        }
        None => translation.words = words.into(),
    }
    translation.words.insert(0, name);
    Ok(translation)
}

/// llama-server's variables that set one of slabserve's flags.
pub fn variables_of(flag: &str) -> Vec<String> {
    Row::all().filter(|row| row.sets(flag)).flat_map(Row::variables).collect()
}

/// Any other bare word is left to clap, which can suggest the command that was meant.
fn starts_options(program: &Command, first: &str) -> bool {
    let is_model = first.contains(['/', '.', ':']) || Path::new(first).is_dir();
    let is_ours = ["help", "-h", "--help", "-V", "--version"].contains(&first)
        || program.find_subcommand(first).is_some();
    !is_ours && (first.starts_with('-') || is_model)
}

impl Translation {
    fn read_flags(&mut self, command: &Command, mut words: VecDeque<OsString>) -> Result<()> {
        while let Some(word) = words.pop_front() {
            let Some((flag, attached)) = word.to_str().and_then(split_flag) else {
                // MODEL, or the `--` that precedes it.
                self.given.insert("--model".into());
                let rest = if word == "--" { words.len() } else { 0 };
                self.words.extend([word].into_iter().chain(words.drain(..rest)));
                continue;
            };
            let ours = find_flag(command, &flag);
            match Row::of_flag(&flag).filter(|row| row.is_mapped() || ours.is_none()) {
                Some(row) => {
                    let count = row.values_before(words.front().and_then(|next| next.to_str()));
                    let value = match attached {
                        None if count > 0 => (words.drain(..count.min(words.len())).next())
                            .map(Some)
                            .with_context(|| format!("{flag} needs a value"))?,
                        attached => attached.map(OsString::from),
                    };
                    self.given.insert(row.long_name().into());
                    self.given.insert(flag.clone());
                    if let Some(word) = self.settle(&flag, row.apply(value.as_deref()))? {
                        self.words.push(word);
                    }
                }
                None => {
                    // A flag's value is passed through, even if it looks like a flag.
                    let has_value = ours.is_some_and(|it| it.get_action().takes_values());
                    self.words.push(with_value(&flag, attached.map(OsStr::new)));
                    self.words.extend(words.pop_front_if(|_| has_value && attached.is_none()));
                    self.given.insert(flag);
                }
            }
        }
        Ok(())
    }

    fn read_variables(&mut self, variables: &BTreeMap<String, OsString>) -> Result<()> {
        let is_read =
            |(name, value): &(&String, &OsString)| Row::is_a_variable(name) && !value.is_empty();
        let mut words = Vec::new();
        for (name, value) in variables.iter().filter(is_read) {
            // `LLAMA_ARG_X=off` also stands for `LLAMA_ARG_NO_X=on`.
            let negation = name.replacen("_ARG_", "_ARG_NO_", 1);
            let Some(row) = Row::all().find(|row| row.reads(name) || row.reads(&negation)) else {
                self.ignored.push(name.clone());
                continue;
            };
            let (text, is_switch) = (value.to_string_lossy(), row.values_before(None) == 0);
            let is_unset = is_switch && is_off(&text) == row.reads(name);
            if !is_unset && !self.is_given(row.long_name()) {
                let outcome = row.apply((!is_switch).then_some(value));
                if !matches!(outcome, Outcome::Ours(flag, _) if self.is_given(flag)) {
                    words.extend(self.settle(name, outcome)?);
                }
            }
        }
        self.words.splice(..0, words);
        Ok(())
    }

    /// Whether the command line set `flag`. A switch counts in either its on or its off form.
    fn is_given(&self, flag: &str) -> bool {
        let positive = |flag: &str| flag.replacen("--no-", "--", 1);
        self.given.iter().any(|given| positive(given) == positive(flag))
    }

    fn settle(&mut self, name: &str, outcome: Outcome) -> Result<Option<OsString>> {
        match outcome {
            Outcome::Ours(flag, value) => {
                // Template kwargs accumulate, and those from the command line come last.
                if flag != "--chat-template-kwargs" {
                    self.given.insert(flag.into());
                }
                return Ok(Some(with_value(flag, value.as_deref())));
            }
            Outcome::Default => {}
            Outcome::Ignored => self.ignored.push(name.into()),
            Outcome::Refused(reason) => bail!("{name} is not supported: {reason}"),
        }
        Ok(None)
    }
}

/// A flag and any value after its `=`. llama-server reads `--top_k` as `--top-k`.
fn split_flag(word: &str) -> Option<(String, Option<&str>)> {
    if word == "--" || !word.starts_with('-') {
        return None;
    }
    let (flag, value) = word.split_once('=').map_or((word, None), |(it, value)| (it, Some(value)));
    Some((if flag.starts_with("--") { flag.replace('_', "-") } else { flag.into() }, value))
}

fn find_flag<'a>(command: &'a Command, flag: &str) -> Option<&'a Arg> {
    match flag.strip_prefix("--") {
        Some(long) => super::flags::find(command, long),
        None => (command.get_arguments())
            .find(|it| it.get_short().is_some_and(|short| flag == format!("-{short}"))),
    }
}

fn with_value(flag: &str, value: Option<&OsStr>) -> OsString {
    let parts: Vec<_> = [OsStr::new(flag)].into_iter().chain(value).collect();
    parts.join(OsStr::new("="))
}

fn is_on(value: &str) -> bool {
    ["on", "enabled", "true", "1"].contains(&value)
}

fn is_off(value: &str) -> bool {
    ["off", "disabled", "false", "0"].contains(&value)
}
