//! `slabserve check`: tests the kernels on a machine that has no Rust.

use std::env::consts::{ARCH, OS};

use anyhow::{Result, ensure};
use slabserve_kernels::check::{self, Checker, Finding};
use slabserve_kernels::{Float, gpu_name, mlx_version};
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use crate::startup::{DeviceArgs, total_host_memory};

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
    let device = hardware.device();
    let checker = Checker::open(device, hardware.threads())?;
    let mut report = Report::default();
    for group in
        check::groups().into_iter().filter(|it| only.as_ref().is_none_or(|only| only == it))
    {
        for &float in floats {
            report.add(&format!("{group}, {float:?}"), |found| {
                checker.run(group, float, seed, found)
            });
        }
    }

    println!("\nTo report a fault, paste this block:\n\n```text");
    let [kernels, reference] = checker.backend_names();
    let run = [("kernels", kernels), ("reference", reference), ("seed", seed.to_string())];
    for (name, value) in machine()?.into_iter().chain(run) {
        println!("{name:10} {value}");
    }
    println!("\n{}\n```", report.lines.join("\n"));
    let Report { cases, failures, .. } = report;
    ensure!(failures == 0, "{failures} of {cases} cases do not match (seed {seed})");
    println!("all {cases} cases match on the {device}");
    Ok(())
}

/// A line for each group and type, and under it each case that fails.
#[derive(Default)]
struct Report {
    lines: Vec<String>,
    cases: usize,
    failures: usize,
}

impl Report {
    /// Prints each case as it ends. An error ends only this group, and counts as a case that fails.
    fn add(&mut self, title: &str, run: impl FnOnce(&mut dyn FnMut(Finding)) -> Result<()>) {
        let (mut matches, mut faults) = (0, Vec::new());
        let outcome = run(&mut |finding| {
            let line = format!("{:8} {finding}", if finding.passes() { "ok" } else { "MISMATCH" });
            println!("{line}");
            if finding.passes() { matches += 1 } else { faults.push(line) }
        });
        if let Err(error) = outcome {
            faults.push(format!("{:8} {error:#}", "STOPPED"));
        }
        let cases = matches + faults.len();
        self.cases += cases;
        self.failures += faults.len();
        self.lines.push(format!("{title:18} {matches} of {cases} match"));
        self.lines.extend(faults.iter().flat_map(|it| it.lines()).map(|line| format!("  {line}")));
    }
}

/// Nothing here names the user or the host.
fn machine() -> Result<[(&'static str, String); 4]> {
    let cpus = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    let system = System::new_with_specifics(cpus)?;
    let processor = system.cpus().first().map_or("", |cpu| cpu.brand());
    let os = System::long_os_version().unwrap_or(OS.into());
    Ok([
        ("slabserve", format!("{}, on MLX {}", env!("CARGO_PKG_VERSION"), mlx_version())),
        ("system", format!("{os}, {ARCH}, {} of memory", total_host_memory()?)),
        ("processor", format!("{} x {processor}", system.cpus().len())),
        ("GPU", gpu_name().unwrap_or_else(|error| error.to_string())),
    ])
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[test]
    fn the_report_has_every_fault_and_goes_on_after_an_error() {
        let finding = |case: &str, error| Finding { case: case.into(), error, tolerance: 0.5 };
        let mut report = Report::default();
        report.add("attention, F16", |found| {
            found(finding("near", 0.25));
            found(finding("lost", f32::NAN));
            bail!("no such name\nat line 3")
        });
        report.add("sampler, F16", |found| {
            found(finding("exact", 0.0));
            Ok(())
        });
        let expected = [
            "attention, F16     1 of 3 match",
            "  MISMATCH error NaN, tolerance 5.0e-1  lost",
            "  STOPPED  no such name",
            "  at line 3",
            "sampler, F16       1 of 1 match",
        ];
        assert_eq!(report.lines, expected);
        assert_eq!((report.cases, report.failures), (4, 2));
    }
}
