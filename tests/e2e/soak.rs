//! Ten thousand requests from clients that behave in every way, on a pool too small for them.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::harness::{Daemon, Folder, events, prompt};

const REQUESTS: usize = 10_000;
const WARM_UP: usize = 4_000;
const CLIENTS: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Seen {
    Completed,
    Left,
    Invalid,
    Refused,
}

async fn client(daemon: &Daemon, number: usize) -> Seen {
    let mut rng = StdRng::seed_from_u64(number as u64);
    let behaviour = rng.random_range(0..20);
    let tokens = if behaviour < 3 { 60 } else { rng.random_range(1..6) };
    let mut ids = prompt(rng.random_range(1..50), number % 40);
    ids.extend((behaviour == 3).then_some(9999));
    let body = json!({"prompt": ids, "max_tokens": tokens, "ignore_eos": true, "stream": true, "stream_options": {"include_usage": true}});
    let request = daemon.posting("/v1/completions").header("x-request-id", number).json(&body);
    let mut response = request.send().await.unwrap();
    match (response.status().as_u16(), behaviour) {
        (400, 3) => return Seen::Invalid,
        (429, _) => {
            tokio::time::sleep(Duration::from_millis(30)).await;
            return Seen::Refused;
        }
        (200, 0) => return Seen::Left,
        (200, 1) => return response.chunk().await.map(|_| Seen::Left).unwrap(),
        (200, 2) => tokio::time::sleep(Duration::from_millis(200)).await,
        (status, _) => assert_eq!(status, 200, "request {number}"),
    }
    let frames = events(response).await;
    let ends = frames.iter().filter(|frame| frame["choices"][0]["finish_reason"] == "length");
    let counted = &frames[frames.len() - 2]["usage"]["completion_tokens"];
    assert!(ends.count() == 1 && counted == tokens, "request {number}: {frames:?}");
    Seen::Completed
}

#[tokio::test]
async fn every_request_ends_once_and_nothing_is_left_behind() {
    soak().await;
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn resident_memory_grows_under_one_percent() {
    let resident = soak().await;
    assert!(resident[1] < resident[0] * 1.01, "{resident:?}");
}

/// Returns the resident size after the warm-up and at the end.
async fn soak() -> Vec<f64> {
    // The pools and the queue are small, so that they fill and requests are preempted and refused.
    let flags = "--parallel 6 --max-queue 10 --kv-tokens 256 --state-slots 8 --log-format json";
    let daemon = Daemon::serve(Folder::tiny("lfm2"), flags).await;
    let spare = daemon.metrics().await.spare();
    let (mut seen, mut resident) = (BTreeMap::<usize, Seen>::new(), Vec::new());
    for numbers in [0..WARM_UP, WARM_UP..REQUESTS] {
        let clients = stream::iter(numbers).map(async |it| (it, client(&daemon, it).await));
        seen.extend(clients.buffer_unordered(CLIENTS).collect::<Vec<_>>().await);
        let metrics = daemon.await_metrics(|it| it.is_idle()).await;
        assert_eq!(metrics.spare(), spare);
        resident.push(daemon.process.resident_kib());
    }
    let preemptions = daemon.metrics().await.preemptions();

    // A request that was never accepted has no line of its own, so the metrics account for it.
    let mut counts = BTreeMap::<Seen, usize>::new();
    for (kind, outcome) in [(Seen::Invalid, "invalid"), (Seen::Refused, "rejected")] {
        let count = seen.values().filter(|it| **it == kind).count();
        assert!(count > 0, "no request was {outcome}");
        assert_eq!(daemon.metrics().await.ended(outcome), count, "{outcome}");
        seen.retain(|_, it| *it != kind);
        counts.insert(kind, count);
    }

    let mut process = daemon.process;
    process.terminate();
    let log = process.ended().await.stderr;
    for line in log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let Some(id) = line["request_id"].as_str() else { continue };
        let seen = seen.remove(&id.parse().unwrap()).expect("a request ends once");
        let outcomes: &[&str] = match seen {
            Seen::Completed => &["completed"],
            Seen::Left => &["cancelled", "completed"],
            Seen::Invalid | Seen::Refused => unreachable!("these were counted above"),
        };
        assert!(outcomes.contains(&line["outcome"].as_str().unwrap()), "{seen:?}: {line}");
        *counts.entry(seen).or_default() += 1;
    }
    println!("{counts:?}, {preemptions} preemptions, resident KiB {resident:?}");
    assert!(seen.is_empty(), "never ended: {seen:?}");
    assert!(counts.len() == 4 && preemptions > 0, "{counts:?}");
    resident
}
