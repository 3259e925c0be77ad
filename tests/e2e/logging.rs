//! The log never stops the server, and says why calls were refused.

use std::time::Instant;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use crate::harness::{Daemon, Folder, Process, eventually, greedy, prompt};

const DROPPED: &str = "log_lines_dropped_total";

async fn serves_and_stops_once_lines_are_lost(closes_the_pipe: bool) {
    let folder = Folder::tiny("llama");
    let mut command = Daemon::command("");
    // Every crate's traces fill the pipe and the queue in a few requests.
    command.arg(folder.as_ref()).env("RUST_LOG", "trace");
    let (process, pipe) = Process::logging_until(&mut command, "gRPC listening on ");
    let _unread = (!closes_the_pipe).then_some(pipe);
    let mut daemon = Daemon::connect(process).await;
    daemon.await_health(200).await;
    eventually(async || {
        daemon.one_by_one(&vec![greedy(prompt(3, 0), 1); 10]).await;
        (daemon.metrics().await.count(DROPPED) > 0).then_some(()).ok_or("no line is lost".into())
    })
    .await;

    let body = json!({"prompt": "a", "max_tokens": 3, "ignore_eos": true});
    assert_eq!(daemon.post_ok("/v1/completions", &body).await["usage"]["completion_tokens"], 3);
    daemon.process.terminate();
    assert_eq!(daemon.process.ended().await.code, Some(0));
}

#[tokio::test]
async fn a_closed_stderr_stops_neither_requests_nor_sigterm() {
    serves_and_stops_once_lines_are_lost(true).await;
}

#[tokio::test]
async fn an_unread_stderr_stops_neither_requests_nor_sigterm() {
    serves_and_stops_once_lines_are_lost(false).await;
}

#[tokio::test]
async fn every_refusal_is_logged_or_counted_in_few_lines() {
    const FLOOD: u64 = 200;
    let daemon = Daemon::serve(Folder::tiny("llama"), "--log-format json --api-key k").await;
    let began = Instant::now();
    let keyless = stream::iter(0..FLOOD).map(|_| daemon.get("/props")).buffer_unordered(8);
    assert!(keyless.all(async |response| response.status() == 401).await);
    let windows = began.elapsed().as_secs() as usize / 5 + 1;
    daemon.try_generate(&greedy(prompt(3, 0), 1)).await.unwrap_err();
    let invalid = daemon.posting("/v1/completions").bearer_auth("k");
    invalid.json(&json!({"prompt": "a", "top_p": "a private matter"})).send().await.unwrap();

    let with_status = |status: &str| {
        let log = daemon.process.log();
        let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        Vec::from_iter(
            lines.filter(|it| it["message"] == "request refused" && it["status"] == status),
        )
    };
    let invalid = eventually(async || {
        let counted: u64 = with_status("401").iter().map(|it| it["count"].as_u64().unwrap()).sum();
        with_status("400").pop().filter(|_| counted == FLOOD).ok_or(format!("{counted} counted"))
    })
    .await;
    assert!(with_status("401").len() <= 11 * windows);
    assert_eq!([&invalid["tenant"], &invalid["reason"]], ["default", "invalid top_p"]);
    assert!(with_status("Unauthenticated")[0]["reason"].as_str().unwrap().contains("API key"));
    assert!(!daemon.process.log().contains("private"));
}
