//! `slabserve reference`: writes docs/flags.md from clap's description of the commands.

use std::fmt::{self, Write};

use clap::{Arg, ArgAction, Command};

use super::help::PAGES;
use super::serve::config::table_of;

const INTRODUCTION: &str = "\
# Commands and flags

<!-- Generated. After changing a flag, run: cargo run -- reference > docs/flags.md -->

`slabserve COMMAND -h` shows a command's common flags, and `--help` shows all of them. With no command,
slabserve serves. It also takes the flags of [llama-server](guides/from-llama-server.md#flags) and many of
[vLLM's](guides/from-vllm.md#flags). A SIZE has a unit, as in `512MiB` or `4GB`. A switch is off unless it is given.

In the [config file](config-file.md), a flag of `serve` is a key with underscores, so `--ctx-size` is `ctx_size`.
The Config column says where that key may stand:

| Config | The key may be in |
|---|---|
| server | `[server]` only |
| model | A `[models.NAME]`, or in `[server]` as the default for every model |
| device | Either table, but all models share one value |
| none | Neither: it is only for the command line |
";

pub fn page(program: &Command) -> Result<String, fmt::Error> {
    let command = |name| program.find_subcommand(name).expect("every page has its command");
    let mut page = INTRODUCTION.to_owned();
    for help in PAGES {
        let (name, this) = (help.command, command(help.command));
        let (about, examples) = (this.get_about().cloned().unwrap_or_default(), help.examples);
        writeln!(page, "\n## {name}\n\n{about}.\n\n```sh\n{}\n```", examples.join("\n"))?;
        if name == "serve" {
            write_groups(&mut page, this)?;
        } else {
            write_own_flags(&mut page, this, command("serve"))?;
        }
    }
    Ok(page)
}

fn write_groups(page: &mut String, serve: &Command) -> fmt::Result {
    let mut last = None;
    let mut args = Vec::from_iter(shown(serve));
    args.sort_by_key(|arg| {
        shown(serve).position(|it| it.get_help_heading() == arg.get_help_heading())
    });
    for arg in args {
        let group = arg.get_help_heading();
        if last.replace(group) != Some(group) {
            group.iter().try_for_each(|group| writeln!(page, "\n### {group}"))?;
            writeln!(page, "\n| Flag | Meaning | Default | Config |\n|---|---|---|---|")?;
        }
        writeln!(page, "{} {} |", row(arg), arg.get_long().map_or("none", table_of))?;
    }
    Ok(())
}

/// A group that `serve` has too gets only a link.
fn write_own_flags(page: &mut String, command: &Command, serve: &Command) -> fmt::Result {
    let is_served = |group| shown(serve).any(|it| it.get_help_heading() == Some(group));
    let (mut own, mut links) = (Vec::new(), Vec::new());
    for arg in shown(command) {
        match arg.get_help_heading().filter(|&group| is_served(group)) {
            Some(group) => {
                links.push(format!("[{group}](#{})", group.to_lowercase().replace(' ', "-")))
            }
            None => own.push(row(arg)),
        }
    }
    if !own.is_empty() {
        writeln!(page, "\n| Flag | Meaning | Default |\n|---|---|---|\n{}", own.join("\n"))?;
    }
    links.dedup();
    if !links.is_empty() {
        writeln!(page, "\nIt also takes the flags under {}.", links.join(", "))?;
    }
    Ok(())
}

fn shown(command: &Command) -> impl Iterator<Item = &Arg> {
    command
        .get_arguments()
        .filter(|it| !it.is_hide_set() && !matches!(it.get_action(), ArgAction::Help))
}

/// The flag, its meaning and its default, as the first cells of a table's row.
fn row(arg: &Arg) -> String {
    let mut meaning =
        arg.get_long_help().or(arg.get_help()).cloned().unwrap_or_default().to_string();
    let (written_default, written_variables) =
        (take(&mut meaning, "default"), take(&mut meaning, "env"));
    let mut sentences = vec![meaning];
    let mut default = written_default.unwrap_or_default();
    if arg.get_action().takes_values() {
        default.extend(arg.get_default_values().iter().map(|it| format!("`{}`", it.display())));
        let values = arg.get_possible_values();
        sentences.extend(list("One of", values.iter().map(|value| value.get_name())));
    }
    let written = written_variables.iter().flat_map(|it| it.split(", "));
    sentences.extend(list(
        "Variables:",
        arg.get_env().and_then(|it| it.to_str()).into_iter().chain(written),
    ));
    let cells = [names(arg), sentences.join(". "), default];
    format!("| {} |", cells.map(|cell| cell.replace('|', "\\|")).join(" | "))
}

fn names(arg: &Arg) -> String {
    let value = arg.get_value_names().filter(|_| arg.get_action().takes_values());
    let long = arg.get_long().map(|long| format!("--{long}"));
    let words = long.into_iter().chain(value.into_iter().flatten().map(ToString::to_string));
    let aliases = arg.get_all_aliases().into_iter().flatten().map(|alias| format!("--{alias}"));
    let names = [Vec::from_iter(words).join(" ")].into_iter();
    let names = names.chain(arg.get_short().map(|short| format!("-{short}"))).chain(aliases);
    Vec::from_iter(names.map(|name| format!("`{name}`"))).join(", ")
}

fn list<'a>(start: &str, items: impl Iterator<Item = &'a str>) -> Option<String> {
    let items = Vec::from_iter(items.map(|item| format!("`{item}`")));
    (!items.is_empty()).then(|| format!("{start} {}", items.join(", ")))
}

/// Cuts a note such as `[default: 8]` out of a flag's help, and returns its text.
fn take(help: &mut String, label: &str) -> Option<String> {
    let (before, rest) = help.split_once(&format!(" [{label}: "))?;
    let (note, after) = rest.split_once(']')?;
    let note = note.to_owned();
    *help = format!("{before}{after}");
    Some(note)
}
