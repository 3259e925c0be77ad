use std::process::ExitCode;

fn main() -> ExitCode {
    slabserve::cli::run()
}
