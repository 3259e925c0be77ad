//! One row of the table, and what it does to a flag.

use std::ffi::{OsStr, OsString};

use super::table::{TABLE, Treatment};
use super::vllm;

const VARIABLE_PREFIX: &str = "LLAMA_ARG_";

#[derive(Clone, Copy)]
pub struct Row {
    pub treatment: Treatment,
    words: &'static str,
}

pub enum Outcome {
    Ours(&'static str, Option<OsString>),
    Default,
    Ignored,
    Refused(&'static str),
}

impl Row {
    pub fn all() -> impl Iterator<Item = Self> {
        let rows = |&(treatment, group): &(_, &'static str)| {
            group.split('|').map(move |words| Self { treatment, words })
        };
        TABLE.iter().chain(vllm::TABLE).flat_map(rows)
    }

    pub fn of_flag(flag: &str) -> Option<Self> {
        let fits = |it: &str| it.strip_suffix('*').map_or(it == flag, |it| flag.starts_with(it));
        Self::all().find(|row| row.spellings().any(fits))
    }

    pub fn is_a_variable(name: &str) -> bool {
        name.starts_with(VARIABLE_PREFIX) || Self::all().any(|row| row.reads(name))
    }

    pub fn reads(self, variable: &str) -> bool {
        self.variables().any(|it| it == variable)
    }

    pub fn variables(self) -> impl Iterator<Item = String> {
        let whole = |name: &str| match name.starts_with("LLAMA_") {
            true => name.to_owned(),
            false => format!("{VARIABLE_PREFIX}{name}"),
        };
        self.words.split_whitespace().filter_map(|word| word.strip_prefix('$')).map(whole)
    }

    /// Whether the row stands for this flag of slabserve's, and takes the same kind of value.
    pub fn sets(self, flag: &str) -> bool {
        match self.treatment {
            Treatment::Renamed(ours) => ours == flag,
            _ => self.is_mapped() && self.spellings().any(|it| it == flag),
        }
    }

    pub fn spellings(self) -> impl Iterator<Item = &'static str> {
        self.words.split_whitespace().filter(|word| word.starts_with('-'))
    }

    pub fn long_name(self) -> &'static str {
        self.spellings().find(|it| it.starts_with("--")).expect("every row has a long spelling")
    }

    /// How many of the next arguments are the flag's values.
    pub fn values_before(self, next: Option<&str>) -> usize {
        let is_switch = |word| super::is_on(word) || super::is_off(word) || word == "auto";
        let counts = |word: &&str| *word == "_" || (*word == "?" && next.is_some_and(is_switch));
        self.words.split_whitespace().filter(counts).count()
    }

    pub fn is_mapped(self) -> bool {
        use Treatment::{Ignored, Refused, RefusedUnless};
        !matches!(self.treatment, Ignored | Refused(_) | RefusedUnless(..))
    }

    pub fn apply(self, value: Option<&OsStr>) -> Outcome {
        let text = value.unwrap_or_default().to_string_lossy();
        let number = |text: &str| text.parse::<f64>().ok();
        let equals =
            |it: &&str| *it == text || number(it).is_some_and(|n| number(&text) == Some(n));
        let ours = |flag| Outcome::Ours(flag, value.map(OsStr::to_owned));
        match self.treatment {
            Treatment::SameOrAutomatic if number(&text).is_some_and(|n| n <= 0.0) => {
                Outcome::Default
            }
            Treatment::Same | Treatment::SameOrAutomatic => ours(self.long_name()),
            Treatment::Renamed(flag) => ours(flag),
            Treatment::Rewritten(rewrite) => rewrite(&text)
                .map_or(Outcome::Default, |(flag, value)| Outcome::Ours(flag, Some(value.into()))),
            Treatment::Ignored => Outcome::Ignored,
            Treatment::RefusedUnless(harmless, _) if harmless.iter().any(equals) => {
                Outcome::Ignored
            }
            Treatment::RefusedUnless(_, reason) | Treatment::Refused(reason) => {
                Outcome::Refused(reason)
            }
        }
    }
}
