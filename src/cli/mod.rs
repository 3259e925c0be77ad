//! Flags and subcommands.

mod check;
mod generate;
mod model;
mod serve;

use std::io::{self, Write};

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::{bench, telemetry};

/// A continuous-batching LLM server on MLX
#[derive(Parser)]
#[command(name = "slabserve", version, args_override_self = true)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model over HTTP and gRPC
    Serve(serve::Options),
    /// Print one reply
    Generate(generate::Options),
    /// Fetch a model and print its folder
    Download(model::Source),
    /// Put load on any OpenAI-style server and report its speed
    Bench(bench::BenchOptions),
    /// Compare every tuned kernel with its portable version on this machine
    Check(check::Options),
}

pub fn run() -> ! {
    let command = Arguments::parse().command;
    telemetry::init_logging();
    let runtime = tokio::runtime::Runtime::new().expect("the system can start threads");
    let result = runtime.block_on(command.run());
    if let Err(error) = &result {
        _ = writeln!(io::stderr(), "error: {error:#}");
    }
    _ = io::stdout().flush();
    slabserve_kernels::exit_at_once(result.is_err().into())
}

impl Command {
    async fn run(self) -> Result<()> {
        match self {
            Self::Serve(options) => serve::run(options).await,
            Self::Generate(options) => generate::run(options).await,
            Self::Download(source) => {
                Ok(writeln!(io::stdout(), "{}", source.locate().await?.display())?)
            }
            Self::Bench(options) => bench::run(options).await,
            Self::Check(options) => check::run(options),
        }
    }
}
