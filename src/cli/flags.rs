//! Flags as plain data, so that those of the command line can be laid over those of a file.

use std::ffi::OsString;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command};

#[derive(Clone, Debug)]
pub struct Flag {
    /// Its long name, without the dashes in front.
    pub name: String,
    /// One for each time that it is given, and `None` for a switch that is on. So a switch that is
    /// off has none.
    pub values: Vec<Option<OsString>>,
    /// Where it is in the config file, unless it is from the command line.
    pub offset: Option<usize>,
}

/// The flags of `T`, as clap describes them.
pub fn command<T: Args>() -> Command {
    T::augment_args(Command::new(super::PROGRAM)).no_binary_name(true)
}

/// Finds a flag by its long name or an alias.
pub fn find<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|it| {
        it.get_long() == Some(name) || it.get_all_aliases().is_some_and(|it| it.contains(&name))
    })
}

/// The flags that the command line or a variable set. MODEL counts as `--model`.
pub fn given<T: Args>(matches: &ArgMatches) -> Vec<Flag> {
    let given = |arg: &Arg| {
        let id = arg.get_id().as_str();
        matches.value_source(id).filter(|&source| source != ValueSource::DefaultValue)?;
        let values =
            matches.get_raw(id)?.map(|it| arg.get_action().takes_values().then(|| it.into()));
        Some(Flag {
            name: arg.get_long().unwrap_or("model").into(),
            values: values.collect(),
            offset: None,
        })
    };
    command::<T>().get_arguments().filter_map(given).collect()
}

/// A flag of `upper` replaces the same flag in `lower`, and any that it conflicts with.
pub fn overlay(command: &Command, lower: &[Flag], upper: &[Flag]) -> Vec<Flag> {
    let excludes = |one: &Flag, other: &Flag| {
        let conflicts = find(command, &one.name).map(|arg| command.get_arg_conflicts_with(arg));
        conflicts.into_iter().flatten().any(|arg| arg.get_long() == Some(&other.name))
    };
    let is_kept = |low: &&Flag| {
        !upper.iter().any(|up| up.name == low.name || excludes(up, low) || excludes(low, up))
    };
    lower.iter().filter(is_kept).chain(upper).cloned().collect()
}

/// Parses those of `flags` that are `T`'s.
pub fn parse<T: Args>(flags: &[Flag]) -> Result<T, clap::Error> {
    let command = command::<T>();
    let own = flags.iter().filter(|flag| find(&command, &flag.name).is_some());
    let words = Vec::from_iter(own.flat_map(Flag::words));
    T::from_arg_matches(&command.try_get_matches_from(words)?)
}

impl Flag {
    /// Its name in the config file and in a request.
    pub fn key(&self) -> String {
        self.name.replace('-', "_")
    }

    fn words(&self) -> impl Iterator<Item = OsString> {
        self.values.iter().map(|value| {
            let mut word = OsString::from(format!("--{}", self.name));
            word.extend(value.iter().flat_map(|value| ["=".as_ref(), value.as_os_str()]));
            word
        })
    }
}
