mod figures;
mod mock_server;
mod runs;
mod sse;
mod workload;

use clap::Parser;

use super::BenchOptions;

fn try_options(flags: &str) -> Result<BenchOptions, clap::Error> {
    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        options: BenchOptions,
    }
    let words = std::iter::once("bench").chain(flags.split_whitespace());
    Command::try_parse_from(words).map(|command| command.options)
}

fn options(flags: &str) -> BenchOptions {
    try_options(flags).unwrap()
}
