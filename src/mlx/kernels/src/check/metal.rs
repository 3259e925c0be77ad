//! Runs the Metal kernels' source through the shim, on the cases that every backend gets.

use std::io::{Read, Seek};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;

use super::{CheckContext, Finding, attention, mlx_alone, recurrent};
use crate::metal::Policy;
use crate::metal::shim::Shim;
use crate::{AttentionSpec, Backend, BackendConfig, ConvForm, Device, Float, Rule};

fn like_a_mac(shim: Shim, float: Float) -> Backend {
    let config = BackendConfig { device: Device::Cpu, tuned: false, threads: 1, float };
    Backend::open(config).unwrap().with_metal(Rc::new(shim.metal()))
}

/// Asserts that all cases pass, and returns their number.
fn passing(
    tuned: Backend,
    reference: Option<Backend>,
    run: impl FnOnce(&mut CheckContext) -> Result<()>,
) -> usize {
    let mut findings = Vec::new();
    let mut report = |finding| findings.push(finding);
    let mut context = CheckContext::new(tuned, 1, &mut report);
    context.reference = reference.unwrap_or(context.reference);
    run(&mut context).unwrap();
    let failures = Vec::from_iter(findings.iter().filter(|it| !Finding::passes(it)));
    assert!(failures.is_empty(), "{failures:#?}");
    findings.len()
}

fn every_case(context: &mut CheckContext) -> Result<()> {
    attention::check(context)?;
    recurrent::check(context)
}

/// Two layers of each kind, as a small hybrid has.
fn hybrid(context: &mut CheckContext) -> Result<()> {
    for _ in 0..2 {
        attention::self_check(context, &AttentionSpec::plain(4, 2, 16))?;
        recurrent::self_check_conv(context, (40, 4, ConvForm::Silu))?;
        recurrent::self_check_recurrence(context, Rule::GatedDelta, [2, 1, 8, 4])?;
    }
    Ok(())
}

/// Asserts that the hybrid's results are right. Returns the number of fallbacks, and the log.
fn start_with(damage: Option<[&'static str; 2]>) -> (usize, String) {
    let (backend, file) = (like_a_mac(Shim { damage }, Float::Bf16), tempfile::tempfile().unwrap());
    let (file, mut log) = (Arc::new(file), String::new());
    let logger = tracing_subscriber::fmt().with_writer(file.clone()).finish();
    tracing::subscriber::with_default(logger, || passing(backend.clone(), None, hybrid));
    (&*file).rewind().unwrap();
    (&*file).read_to_string(&mut log).unwrap();
    (backend.take_kernel_fallbacks(), log)
}

#[test]
fn the_metal_kernels_agree_with_the_portable_ones_in_f32() {
    let _alone = mlx_alone();
    let tuned = like_a_mac(Shim::default(), Float::F32).with_policy(Policy::All);
    assert!(passing(tuned, None, every_case) >= 25);
}

/// This is the comparison that `slabserve check` makes on a Mac.
#[test]
fn the_metal_kernels_in_bf16_agree_with_the_cpus() {
    let _alone = mlx_alone();
    let tuned = like_a_mac(Shim::default(), Float::Bf16).with_policy(Policy::All);
    assert!(passing(tuned, Some(Backend::on_host(1).unwrap()), every_case) >= 25);
}

#[test]
fn sound_metal_kernels_pass_their_check_at_start() {
    let _alone = mlx_alone();
    assert_eq!(start_with(None), (0, String::new()));
}

#[test]
fn a_broken_metal_kernel_falls_back_alone_with_one_log_line() {
    let _alone = mlx_alone();
    let barrier = "}\nthreadgroup_barrier(mem_flags::mem_threadgroup);";
    for (kernel, damage, reason) in [
        ("convolution", ["bias[channel]", "no_such_name"], "no_such_name"),
        ("recurrence", ["state[c][i] *= decay", "state[c][i] *= 1.0f"], "tolerance"),
        ("paged_attention", ["at < end_key", "at <= end_key"], "reason"),
        ("paged_attention", ["sum / total", "sum"], "tolerance"),
        ("kv_store", [barrier, "}"], "tolerance"),
    ] {
        let (fallbacks, log) = start_with(Some(damage));
        assert_eq!((fallbacks, log.lines().count()), (1, 1), "{damage:?}: {log}");
        assert!(log.contains(&format!("`{kernel}` failed")) && log.contains(reason), "{log}");
    }
}
