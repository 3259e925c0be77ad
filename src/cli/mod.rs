//! Flags and subcommands.

mod check;
mod generate;
mod model;
mod serve;

use std::io::Write;
use std::process::ExitCode;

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

/// How a command left the engine's thread.
enum Ended {
    Joined,
    /// It may still be inside MLX, so the process must not run MLX's destructors.
    Abandoned,
}

pub fn run() -> ExitCode {
    let command = Arguments::parse().command;
    telemetry::init_logging();
    let runtime = tokio::runtime::Runtime::new().expect("the system can start threads");
    let status = match runtime.block_on(command.run()) {
        Ok(Ended::Joined) => {
            runtime.shutdown_background();
            return ExitCode::SUCCESS;
        }
        Ok(Ended::Abandoned) => 0,
        Err(error) => {
            _ = writeln!(std::io::stderr(), "error: {error:#}");
            1
        }
    };
    _ = std::io::stdout().flush();
    slabserve_kernels::exit_at_once(status)
}

impl Command {
    async fn run(self) -> Result<Ended> {
        match self {
            Self::Serve(options) => return serve::run(options).await,
            Self::Generate(options) => generate::run(options).await?,
            Self::Download(source) => {
                writeln!(std::io::stdout(), "{}", source.locate().await?.display())?
            }
            Self::Check(options) => std::thread::spawn(|| check::run(options))
                .join()
                .map_err(|_| anyhow::anyhow!("a check panicked"))??,
            Self::Bench(options) => bench::run(options).await?,
        }
        Ok(Ended::Joined)
    }
}
