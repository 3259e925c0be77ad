//! Each kind of state is limited by its own pool, and running out of one fails nothing.

use crate::harness::{
    Ask, Daemon, Folder, HYBRIDS, ROOM_FOR_ENDLESS, assert_identical, cached, collect, endless,
    greedy, prompt,
};

#[tokio::test]
async fn a_model_without_attention_has_no_blocks_and_no_limit_from_them() {
    let model = Folder::tiny("mamba2");
    let daemon = Daemon::serve(&model, "--kv-tokens 16 --state-slots 5").await;
    assert_eq!(daemon.generate(&greedy(prompt(1000, 0), 100)).await.token_ids.len(), 100);
    let metrics = daemon.metrics().await;
    assert!(metrics.is_idle());
    assert_eq!(metrics.spare(), [0, 5]);
}

#[tokio::test]
async fn a_window_serves_a_sequence_far_longer_than_its_pool() {
    let model = Folder::tiny("mistral");
    let request = greedy(prompt(600, 0), 300);
    let expected = Daemon::serve(&model, "").await.generate(&request).await;
    let daemon = Daemon::serve(&model, "--kv-tokens 96 --batch-size 32").await;
    assert_identical(&daemon.generate(&request).await, &expected, "in a small pool");
    let metrics = daemon.metrics().await;
    assert!(metrics.is_idle());
    assert_eq!(metrics.spare(), [6, 0]);
}

#[tokio::test]
async fn twenty_requests_take_turns_in_two_slots() {
    // The requests share prefixes and repeat, so that snapshots compete for the slots too.
    let member =
        |index: usize| greedy([prompt(40, index % 3), prompt(index % 5, 9)].concat(), 10 + index);
    let requests = Vec::from_iter((0..20).map(member));
    for family in HYBRIDS {
        let model = Folder::tiny(family);
        let cold = Daemon::serve(&model, "--no-prefix-cache").await.one_by_one(&requests).await;
        let daemon = Daemon::serve(&model, "--state-slots 2").await;
        let baseline = daemon.metrics().await.spare();
        for (reply, cold) in daemon.all_at_once(&requests).await.iter().zip(&cold) {
            assert_identical(reply, cold, family);
        }
        let metrics = daemon.await_metrics(|now| now.ended("completed") == 20).await;
        assert!(metrics.is_idle(), "{family}: {metrics:#?}");
        assert_eq!((metrics.spare(), baseline[1]), (baseline, 2), "{family}");
    }
}

#[tokio::test]
async fn when_slots_run_out_snapshots_are_evicted_and_then_requests_wait() {
    let model = Folder::tiny("qwen3_5");
    let daemon = Daemon::serve(&model, &format!("{ROOM_FOR_ENDLESS} --state-slots 2")).await;
    let request = greedy(prompt(40, 0), 5);
    let first = daemon.generate(&request).await;
    assert_eq!(daemon.metrics().await.slots("cached"), 2);

    let hold_a_slot = async |salt| daemon.stream(&endless(prompt(1, 0)).salted(salt)).await;
    let holders = [hold_a_slot(1).await, hold_a_slot(2).await];
    let queued = daemon.stream(&request).await;
    let full = daemon.await_metrics(|now| (now.running(), now.waiting()) == (2, 1)).await;
    assert_eq!(["active", "cached", "free"].map(|state| full.slots(state)), [2, 0, 0]);

    drop(holders);
    let second = collect(queued).await;
    assert_eq!(cached(&second), 0);
    assert_identical(&second, &first, "after its snapshots were evicted");
}
