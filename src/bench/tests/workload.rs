use std::collections::BTreeSet;

use super::{options, try_options};
use crate::bench::workload::Workload;

fn workload(flags: &str) -> Workload {
    Workload::new(&options(flags))
}

#[test]
fn the_seed_fixes_lengths_and_arrivals_but_not_ids() {
    let [one, same, other] = [7, 7, 8].map(|seed| workload(&format!("--rate 2 --seed {seed}")));
    assert!(one.jobs == same.jobs && one.arrivals == same.arrivals);
    assert!(one.jobs != other.jobs && one.arrivals != other.arrivals);
    assert_eq!(one.jobs, workload("--seed 7").jobs);
    assert_ne!(one.prompt(one.jobs[0]), same.prompt(same.jobs[0]));
}

#[test]
fn spans_include_both_ends() {
    let workload = workload("--prompt 2:4 --reply 9:10 --token-ids 0:1");
    let jobs = || workload.jobs.iter().copied();
    assert_eq!(BTreeSet::from_iter(jobs().map(|job| job.prompt_tokens)), [2, 3, 4].into());
    assert_eq!(BTreeSet::from_iter(jobs().map(|job| job.reply_tokens)), [9, 10].into());
    assert_eq!(BTreeSet::from_iter(jobs().flat_map(|job| workload.prompt(job))), [0, 1].into());
}

#[test]
fn prompts_share_their_prefix_and_no_more() {
    let workload = workload("--shared 20 --prompt 10");
    let [first, second] = [0, 1].map(|index| workload.prompt(workload.jobs[index]));
    assert_eq!((first.len(), &first[..20]), (30, &second[..20]));
    assert_ne!(first[20..], second[20..]);
}

#[test]
fn gaps_between_arrivals_are_exponential_at_the_rate() {
    let arrivals = workload("--rate 4 --requests 10001").arrivals.unwrap();
    let gaps: Vec<f64> = arrivals.windows(2).map(|at| (at[1] - at[0]).as_secs_f64()).collect();
    let mean = gaps.iter().sum::<f64>() / 1e4;
    let share_above_mean = gaps.iter().filter(|&&gap| gap > 0.25).count() as f64 / 1e4;
    assert!((mean - 0.25).abs() < 0.01, "{mean}");
    assert!((share_above_mean - (-1f64).exp()).abs() < 0.02, "{share_above_mean}");
}

#[test]
fn senseless_flags_are_refused() {
    for flags in [
        "--clients 0",
        "--requests 0",
        "--rate 0",
        "--rate NaN",
        "--rate 2 --clients 4",
        "--timeout inf",
        "--prompt 9:3",
        "--reply 0:3",
        "--token-ids a:b",
        "--extra [1]",
        "--extra []",
        "--url localhost:8080",
    ] {
        assert!(try_options(flags).is_err(), "{flags}");
    }
}
