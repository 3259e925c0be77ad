//! `slabserve check`: tests the kernels on a machine that has no Rust.

use anyhow::{Result, ensure};
use slabserve_kernels::Float;
use slabserve_kernels::check::{self, Finding};

use crate::startup::DeviceArgs;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    hardware: DeviceArgs,

    /// Check only the kernels for checkpoints of this type
    #[arg(long, value_enum)]
    dtype: Option<Dtype>,

    /// Check only this group of kernels
    #[arg(long, value_name = "GROUP", value_parser = check::groups())]
    only: Option<String>,

    /// Picks the random cases
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Dtype {
    Bf16,
    F16,
    F32,
}

pub fn run(Options { hardware, dtype, only, seed }: Options) -> Result<()> {
    let floats: &[Float] = match dtype {
        None => &Float::ALL,
        Some(Dtype::Bf16) => &[Float::Bf16],
        Some(Dtype::F16) => &[Float::F16],
        Some(Dtype::F32) => &[Float::F32],
    };
    let (device, mut cases, mut failures) = (hardware.device(), 0, 0);
    check::run(device, hardware.threads(), floats, only.as_deref(), seed, &mut |finding| {
        let verdict = if finding.passes() { "ok" } else { "MISMATCH" };
        cases += 1;
        failures += usize::from(!finding.passes());
        let Finding { case, error, tolerance } = finding;
        println!("{verdict:8} error {error:.1e}, tolerance {tolerance:.1e}  {case}");
    })?;
    ensure!(failures == 0, "{failures} of {cases} cases do not match (seed {seed})");
    println!("all {cases} cases match on the {device}");
    Ok(())
}
