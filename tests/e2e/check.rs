//! `slabserve check`.

use crate::harness::{Process, assert_mentions, slabserve};

#[tokio::test]
async fn a_check_ends_with_a_block_to_paste_into_a_bug_report() {
    let flags = "check --device cpu --threads 1 --dtype f32 --only recurrent --seed 7";
    let ended = Process::run(&mut slabserve(flags)).await;
    let (_, report) = ended.stdout.split_once("```text\n").unwrap();
    let (report, verdict) = report.split_once("```\n").unwrap();
    let lines = [
        concat!("slabserve  ", env!("CARGO_PKG_VERSION"), ", on MLX 0."),
        std::env::consts::ARCH,
        "kernels    CPU (tuned kernels",
        "reference  CPU (portable kernels)",
        "seed       7",
        "recurrent, F32     10 of 10 match",
    ];
    assert_mentions(report, &lines);
    assert_eq!(verdict.trim(), "all 10 cases match on the CPU");
}
