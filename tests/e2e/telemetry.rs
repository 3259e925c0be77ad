//! Logs, traces, the bounds on metrics, and the map of the pools.

use std::io::Read;

use axum::Router;
use axum::body::Bytes;
use axum::routing::post;
use flate2::read::GzDecoder;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::mpsc::unbounded_channel;

use crate::bad_checkpoints::assert_refused;
use crate::harness::{Daemon, Folder, ROOM_FOR_ENDLESS, endless, eventually, greedy, prompt};

const PROMPT: &str = "a private matter";

async fn ask(daemon: &Daemon, header: &str, value: &str) -> String {
    let body = json!({"prompt": PROMPT, "max_tokens": 3, "ignore_eos": true});
    let request = daemon.posting("/v1/completions").header(header, value).json(&body);
    request.send().await.unwrap().headers()["x-request-id"].to_str().unwrap().into()
}

#[tokio::test]
async fn json_logs_have_request_ids_and_no_text() {
    let mut daemon = Daemon::serve(Folder::tiny("llama"), "--log-format json -ngl 9").await;
    assert_eq!(ask(&daemon, "x-request-id", "abc-1").await, "abc-1");
    let invented = ask(&daemon, "x-request-id", "two \"words\"").await;
    daemon.post("/v1/completions", &json!({"prompt": "a", "grammar": PROMPT})).await;
    daemon.process.terminate();

    let log = daemon.process.ended().await.stderr;
    assert!(!log.contains("private") && !log.contains("words"), "{log}");
    let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let saying =
        |message: &str| Vec::from_iter(lines.clone().filter(|it| it["message"] == message));
    let (ends, refusals) = (saying("request ended"), saying("request refused"));
    let summary =
        |at: usize| ["request_id", "outcome", "completion_tokens"].map(|it| ends[at][it].clone());
    assert_eq!(summary(0), [json!("abc-1"), json!("completed"), json!(3)]);
    assert_eq!(ends.len(), 2, "{log}");
    assert_eq!(ends[1]["request_id"], invented);
    assert_eq!(refusals.last().unwrap()["status"], "400");
}

#[tokio::test]
async fn a_reply_is_a_span_in_its_callers_trace() {
    let (sender, mut exports) = unbounded_channel();
    let collect = move |body: Bytes| async move { sender.send(body).unwrap() };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let flags = format!("--otlp-endpoint http://{}", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, Router::new().route("/v1/traces", post(collect))).into_future(),
    );

    let mut daemon = Daemon::serve(Folder::tiny("llama"), &flags).await;
    let parent = format!("00-{}-{}-01", "ab".repeat(16), "cd".repeat(8));
    let request_id = ask(&daemon, "traceparent", &parent).await;
    daemon.process.terminate();
    assert_eq!(daemon.process.ended().await.code, Some(0));

    let export = ExportTraceServiceRequest::decode(exports.try_recv().unwrap()).unwrap();
    let span = &export.resource_spans[0].scope_spans[0].spans[0];
    assert_eq!((&*span.trace_id, &*span.parent_span_id), (&[0xab; 16][..], &[0xcd; 8][..]));
    assert!(
        (span.start_time_unix_nano..=span.end_time_unix_nano)
            .contains(&span.events[0].time_unix_nano)
    );
    let written = format!("{export:?}");
    assert!(written.contains(&request_id) && !written.contains("private"));
}

#[tokio::test]
async fn the_standard_variables_set_the_endpoint_the_compression_and_the_name() {
    let (sender, mut exports) = unbounded_channel();
    let collect = move |body: Bytes| async move { sender.send(body).unwrap() };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}/in", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().route("/in", post(collect))).into_future());

    let (folder, mut command) = (Folder::tiny("llama"), Daemon::command(""));
    command.arg(folder.as_ref()).envs([
        ("OTEL_EXPORTER_OTLP_ENDPOINT", ""),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", &endpoint),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip"),
        ("OTEL_SERVICE_NAME", ""),
        ("OTEL_RESOURCE_ATTRIBUTES", "service.name=our-chat"),
    ]);
    let mut daemon = Daemon::launch(&mut command).await.ready().await;
    ask(&daemon, "x-request-id", "a").await;
    daemon.process.terminate();
    assert_eq!(daemon.process.ended().await.code, Some(0));

    let mut bytes = Vec::new();
    GzDecoder::new(&*exports.try_recv().unwrap()).read_to_end(&mut bytes).unwrap();
    let export = ExportTraceServiceRequest::decode(&*bytes).unwrap();
    let attributes = &export.resource_spans[0].resource.as_ref().unwrap().attributes;
    let name = attributes.iter().find(|it| it.key == "service.name");
    assert!(format!("{name:?}").contains("our-chat"), "{name:?}");
}

#[tokio::test]
async fn no_request_can_add_a_series() {
    let daemon = Daemon::serve(Folder::tiny("llama"), "--metrics-compat vllm,llamacpp").await;
    let lines = async || daemon.get("/metrics").await.text().await.unwrap().lines().count();
    let before = lines().await;
    for at in 0..500 {
        daemon.get(&format!("/path-{at}")).await;
        let body = json!({"model": format!("model-{at}"), "prompt": [at], "max_tokens": 1});
        daemon.posting("/v1/completions").bearer_auth(at).json(&body).send().await.unwrap();
    }
    assert_eq!(lines().await, before);
    let metrics = daemon.metrics().await;
    assert_eq!([metrics.ended("completed"), metrics.ended("invalid")], [320, 180]);
}

#[tokio::test]
async fn the_map_shows_where_the_active_and_the_cached_blocks_are() {
    let await_map = async |daemon: &Daemon, pool: &str, start: &str| {
        eventually(async || match daemon.get("/pool").await.json::<Value>().await.unwrap() {
            map if map[pool]["cells"].as_str().unwrap().starts_with(start) => Ok(map),
            map => Err(map.to_string()),
        })
        .await
    };
    let daemon = Daemon::serve(Folder::tiny("llama"), "--kv-tokens 80").await;
    daemon.generate(&greedy(prompt(40, 0), 1)).await;
    assert_eq!(await_map(&daemon, "blocks", "ccfff").await["blocks"]["total"], 5);

    let daemon =
        Daemon::serve(Folder::tiny("mamba2"), &format!("--no-prefix-cache {ROOM_FOR_ENDLESS}"))
            .await;
    let _running = daemon.stream(&endless(prompt(3, 0))).await;
    await_map(&daemon, "slots", "aff").await;
}

#[tokio::test]
async fn listening_beyond_loopback_needs_a_key_or_no_auth() {
    assert_refused(Folder::tiny("llama"), "--host 0.0.0.0", &["--api-key", "--no-auth"]).await;
    for (flags, warns) in [("--no-auth", true), ("--api-key k", false)] {
        let daemon = Daemon::serve(Folder::tiny("llama"), &format!("--host 0.0.0.0 {flags}")).await;
        assert_eq!(daemon.process.log().contains("WARN NO KEY IS NEEDED"), warns);
    }
}

#[tokio::test]
async fn the_choices_of_one_prompt_are_not_cache_hits() {
    let daemon = Daemon::serve(Folder::tiny("llama"), "").await;
    let body = json!({"prompt": prompt(40, 0), "n": 8, "max_tokens": 1});
    for expected in [(0, 40), (32, 80)] {
        daemon.post_ok("/v1/completions", &body).await;
        let now = daemon.metrics().await;
        let prompts = now.count(r#"prompt_tokens_total{tenant="default"}"#);
        assert_eq!((now.hit_tokens(), prompts), expected);
    }
}
