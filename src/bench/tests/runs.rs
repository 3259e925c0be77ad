//! Whole runs against the mock server.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use serde_json::json;

use super::mock_server::MockServer;
use super::options;
use crate::bench::client::Client;
use crate::bench::report::Report;
use crate::bench::{measure, run};

async fn bench(url: &str, flags: &str) -> Report {
    let options = options(&format!("--url {url} --prompt 4 --reply 5 {flags}"));
    measure(&options, &ProgressBar::hidden()).await.unwrap()
}

#[tokio::test]
async fn a_closed_loop_keeps_exactly_its_clients_busy() {
    let server = MockServer::start(3).await;
    let report = bench(&server.url, "--clients 3 --shared 2").await;
    assert_eq!((report.requests, report.failed), (30, 0));
    assert_eq!((report.prompt_tokens, report.output_tokens), (30 * 6, 30 * 5));
    assert_eq!(server.most_at_once.load(SeqCst), 3);
}

#[tokio::test]
async fn an_open_loop_sends_without_waiting_for_replies() {
    let server = MockServer::start(40).await;
    let report = bench(&server.url, "--rate 1000 --requests 40 --timeout 60").await;
    assert_eq!((report.requests, report.failed), (40, 0));
}

#[tokio::test]
async fn a_request_has_the_key_the_first_model_and_the_extra_fields() {
    let server = MockServer::start(1).await;
    let extra = r#"{"temperature":0.5,"top_k":3}"#;
    bench(&server.url, &format!("--requests 1 --token-ids 7 --api-key sk --extra {extra}")).await;
    let expected = json!({
        "authorization": "Bearer sk", "model": "first", "prompt": [7, 7, 7, 7], "max_tokens": 5,
        "temperature": 0.5, "top_k": 3, "ignore_eos": true, "stream": true,
        "stream_options": { "include_usage": true },
    });
    assert_eq!(*server.bodies.lock().unwrap(), [expected]);
}

#[tokio::test]
async fn the_model_is_the_flag_else_the_first_listed_else_absent() {
    for (path, flags, model) in [
        ("/v1", "--model mine", Some("mine")),
        ("/v1/", "", Some("first")),
        ("/unlisted", "", None),
    ] {
        let server = MockServer::start(1).await;
        bench(&format!("{}{path}", server.url), &format!("--requests 1 {flags}")).await;
        assert_eq!(server.bodies.lock().unwrap()[0].get("model"), model.map(|m| json!(m)).as_ref());
    }
}

#[tokio::test]
async fn a_failed_request_is_counted_with_its_cause_and_the_rest_go_on() {
    for (fault, cause) in [
        ("refuse", "HTTP 429 Too Many Requests: queue full"),
        ("error", "engine died"),
        ("garble", "unreadable chunk `{oops`"),
        ("cut", "the stream was cut"),
        ("short", "asked for 5 tokens, but usage says 4"),
        ("no-usage", "no usage"),
    ] {
        let server = MockServer::start(1).await;
        let flags = format!(r#"--clients 1 --requests 3 --extra {{"fault":"{fault}"}}"#);
        let report = bench(&server.url, &flags).await;
        assert_eq!((report.requests, report.failed, report.output_tokens), (3, 1, 10), "{fault}");
        let found = report.first_failure.unwrap();
        assert!(found.contains(cause), "{fault}: {found}");
    }
}

#[tokio::test]
async fn requests_take_turns_through_a_list_of_extra_fields() {
    let server = MockServer::start(1).await;
    bench(&server.url, r#"--clients 1 --requests 3 --extra [{"top_k":1},{"top_k":2}]"#).await;
    let bodies = server.bodies.lock().unwrap();
    assert_eq!(Vec::from_iter(bodies.iter().map(|body| &body["top_k"])), [1, 2, 1]);
}

#[tokio::test]
async fn a_whole_stream_needs_no_done_marker() {
    let server = MockServer::start(1).await;
    assert_eq!(bench(&server.url, r#"--requests 2 --extra {"fault":"no-done"}"#).await.failed, 0);
}

#[tokio::test]
async fn a_request_that_is_never_answered_times_out() {
    let server = MockServer::start(2).await;
    let report = bench(&server.url, "--requests 1 --timeout 0.05").await;
    assert!(report.first_failure.unwrap().contains("--timeout"));
}

#[tokio::test]
async fn any_failure_fails_the_command() {
    let server = MockServer::start(1).await;
    let flags = format!(r#"--url {} --requests 2 --json --extra {{"fault":"cut"}}"#, server.url);
    // The run is spawned because callers need the future to be `Send`.
    let error = tokio::spawn(run(options(&flags))).await.unwrap().unwrap_err();
    assert!(error.to_string().starts_with("1 of 2 requests failed. The first: the stream was cut"));
}

#[tokio::test]
async fn a_server_that_is_not_there_is_an_error_before_any_load() {
    // The socket is bound but not listening, so the port is ours and refuses connections.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let options = options(&format!("--url http://{}", socket.local_addr().unwrap()));
    assert!(run(options).await.unwrap_err().to_string().contains("cannot reach"));
}

#[tokio::test]
async fn latency_counts_from_when_a_request_was_due_and_only_tokens_make_gaps() {
    let server = MockServer::start(1).await;
    let client = Client::connect(&options(&format!("--url {}", server.url))).await.unwrap();
    let lateness = Duration::from_secs(5);
    let reply = client.complete(vec![1], 5, Instant::now() - lateness).await.unwrap();
    assert!(lateness <= reply.first_token && reply.first_token <= reply.total);
    assert_eq!(reply.gaps.len(), 4);
}
