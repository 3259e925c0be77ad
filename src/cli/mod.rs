//! Flags and subcommands.

mod attachments;
mod chat;
mod check;
mod columns;
mod downloads;
mod draft;
mod estimate;
mod flags;
mod generate;
mod help;
mod llama;
mod mistakes;
mod model;
mod out_of_memory;
mod printer;
mod reference;
mod remote;
mod replies;
mod serve;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::io::{self, Write};

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;

use crate::bench;
use slabserve_frontend::telemetry::Log;
use slabserve_frontend::text::grammar;

const PROGRAM: &str = "slabserve";

/// A continuous-batching LLM server on MLX
#[derive(Parser)]
#[command(name = PROGRAM, version, args_override_self = true)]
#[command(
    after_help = "With no command it serves. `slabserve COMMAND -h` shows how to use a command."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve models over HTTP and gRPC
    Serve(Box<serve::Options>),
    /// Print one reply
    Generate(generate::Options),
    /// Talk to a model in the terminal
    Chat(chat::Options),
    /// Fetch a model and print its folder
    Download(model::Source),
    /// List the downloaded models
    List(downloads::Cache),
    /// Delete downloaded models
    Remove(downloads::RemoveOptions),
    /// Say how much memory a model would take, from its config alone
    Estimate(estimate::Options),
    /// Put load on any OpenAI-style server and report its speed
    Bench(bench::BenchOptions),
    /// Test this machine's kernels against a reference, and print a report
    Check(check::Options),
    /// Print a script that completes slabserve's commands and flags
    Completions {
        /// The shell that will read the script
        shell: Shell,
    },
    /// Print docs/flags.md
    #[command(hide = true)]
    Reference,
}

pub fn run() -> ! {
    if std::env::args_os().nth(1).is_some_and(|word| word == grammar::TRIAL_ARGUMENT) {
        grammar::run_trials();
        slabserve_kernels::exit_at_once(0)
    }
    let (Arguments { command }, ignored) = Arguments::read();
    let log = match &command {
        Command::Serve(options) => Log::for_server(options.log_format()),
        _ => Log::for_command(),
    };
    if !ignored.is_empty() {
        tracing::info!("ignoring what has no meaning here: {}", ignored.join(" "));
    }
    let runtime = tokio::runtime::Runtime::new().expect("the system can start threads");
    let error = runtime.block_on(command.run()).err().filter(|it| !printer::reader_has_left(it));
    if let Some(error) = &error {
        log.error(&format!("{error:#}"));
    }
    log.flush();
    _ = io::stdout().flush();
    slabserve_kernels::exit_at_once(error.is_some().into())
}

impl Arguments {
    /// Parses the arguments, and also returns the ignored llama-server flags. Exits on bad
    /// arguments.
    fn read() -> (Self, Vec<String>) {
        let words = std::env::args_os().skip(1).collect();
        let variables = (std::env::vars_os())
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value)))
            .collect();
        Self::try_read(words, &variables).unwrap_or_else(|error| error.exit())
    }

    fn try_read(
        words: VecDeque<OsString>,
        variables: &BTreeMap<String, OsString>,
    ) -> Result<(Self, Vec<String>), clap::Error> {
        let llama::Translation { words, ignored, .. } =
            llama::translate(&Self::built(), words, variables)
                .map_err(|it| clap::Error::raw(ErrorKind::InvalidValue, format!("{it}\n")))?;
        mistakes::check_keys(&words)?;
        let matches = Self::described()
            .try_get_matches_from([&[PROGRAM.into()], &words[..]].concat())
            .map_err(|error| mistakes::explain(error, &words))?;
        let mut arguments = Self::from_arg_matches(&matches)?;
        let (_, matches) = matches.subcommand().expect("a command is required");
        match &mut arguments.command {
            Command::Serve(options) => options.given = flags::given::<serve::Options>(matches),
            Command::Chat(options) => options.given = flags::given::<chat::Options>(matches),
            _ => {}
        }
        Ok((arguments, ignored))
    }

    fn described() -> clap::Command {
        help::add_to(Self::command())
    }

    /// clap settles which flags take values only when it builds them.
    fn built() -> clap::Command {
        let mut program = Self::described();
        program.build();
        program
    }
}

impl Command {
    async fn run(self) -> Result<()> {
        match self {
            Self::Serve(options) => serve::run(*options).await,
            Self::Generate(options) => generate::run(options).await,
            Self::Chat(options) => chat::run(options).await,
            Self::Download(source) => {
                Ok(writeln!(io::stdout(), "{}", source.locate().await?.display())?)
            }
            Self::List(cache) => downloads::list(&cache),
            Self::Remove(options) => downloads::remove(&options),
            Self::Estimate(options) => estimate::run(options).await,
            Self::Bench(options) => bench::run(options).await,
            Self::Check(options) => check::run(options),
            Self::Completions { shell } => {
                // clap_complete panics if a write fails.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Arguments::command(), PROGRAM, &mut script);
                Ok(io::stdout().write_all(&script)?)
            }
            Self::Reference => {
                Ok(write!(io::stdout(), "{}", reference::page(&Arguments::built())?)?)
            }
        }
    }
}
