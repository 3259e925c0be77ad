//! What an operator sees: metrics, health, reflection and shutdown.

use std::process::Command;

use futures_util::stream;
use serde_json::{Value, json};
use slabserve_frontend::grpc::proto::GetModelRequest;
use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;

use crate::harness::{
    Daemon, Folder, ROOM_FOR_ENDLESS, WEIGHTS, assert_mentions, endless, events, greedy, prompt,
    take,
};

async fn grpc_health(daemon: &Daemon) -> ServingStatus {
    let mut client = HealthClient::new(daemon.channel.clone());
    client.check(HealthCheckRequest::default()).await.unwrap().get_ref().status()
}

async fn assert_unavailable(daemon: &Daemon) {
    assert_eq!(daemon.get("/health").await.status(), 503);
    assert_eq!(grpc_health(daemon).await, ServingStatus::NotServing);
    assert_eq!(daemon.post("/v1/completions", &json!({"prompt": "a"})).await.status(), 503);
    let refusal = daemon.try_generate(&greedy(vec![5], 1)).await.unwrap_err();
    assert_eq!(refusal.code(), Code::Unavailable);
}

#[tokio::test]
async fn metrics_count_what_a_request_did() {
    let model = Folder::tiny("llama");
    let daemon =
        Daemon::serve(&model, "--kv-tokens 256 --batch-size 16 --served-model-name tiny").await;
    daemon.generate(&greedy(prompt(40, 0), 5)).await;
    let metrics = daemon.await_metrics(|now| now.ended("completed") == 1).await;
    for (series, expected) in [
        (r#"kv_slab_blocks{state="active"}"#, 0),
        ("kv_slab_occupancy_ratio", 0),
        ("requests_running", 0),
        ("requests_waiting", 0),
        ("preemptions_total", 0),
        // Three chunks of the prompt, the last of which samples a token, and four decode steps.
        ("steps_total", 7),
        ("step_tokens_count", 7),
        ("step_tokens_sum", 44),
        (r#"prompt_tokens_total{tenant="default"}"#, 40),
        (r#"generated_tokens_total{tenant="default"}"#, 5),
        (r#"queue_seconds_count{tenant="default",model="tiny"}"#, 1),
        (r#"time_to_first_token_seconds_count{tenant="default",model="tiny"}"#, 1),
        (r#"inter_token_seconds_count{tenant="default",model="tiny"}"#, 4),
        (r#"request_duration_seconds_count{tenant="default",model="tiny"}"#, 1),
    ] {
        assert_eq!(metrics.value(series), f64::from(expected), "{series}");
    }
    assert_eq!(metrics.blocks("free") + metrics.blocks("cached"), 16);
}

#[tokio::test]
async fn occupancy_is_the_share_of_blocks_in_use() {
    let model = Folder::tiny("llama");
    let flags = "--ctx-size 400000 --kv-tokens 400000 --batch-size 1";
    let daemon = Daemon::serve(&model, flags).await;
    // A prompt takes all its blocks at once, and this one never finishes its prefill.
    let _held = daemon.stream(&greedy(prompt(99_990, 0), 1)).await;
    daemon.await_metrics(|now| now.steps() > 1).await;
    let metrics = daemon.metrics().await;
    assert_eq!([metrics.blocks("active"), metrics.blocks("free")], [6_250, 18_750]);
    assert_eq!(metrics.value("kv_slab_occupancy_ratio"), 0.25);
}

#[tokio::test]
async fn both_ports_describe_the_service_and_the_model() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "--ctx-size 512").await;
    assert_eq!(grpc_health(&daemon).await, ServingStatus::Serving);

    let described = daemon.grpc().get_model(GetModelRequest::default()).await.unwrap().into_inner();
    assert_eq!((described.vocab_size, described.max_sequence_tokens), (320, 512));
    let listed: Value = daemon.get("/v1/models").await.json().await.unwrap();
    assert_eq!(listed["data"][0]["id"], described.name);
    assert_eq!(listed["data"][0]["max_model_len"], 512);

    let message_request = Some(MessageRequest::ListServices(String::new()));
    let question = stream::iter([ServerReflectionRequest { host: String::new(), message_request }]);
    let mut reflection = ServerReflectionClient::new(daemon.channel.clone());
    let mut answers = reflection.server_reflection_info(question).await.unwrap().into_inner();
    let services = format!("{:?}", answers.message().await.unwrap());
    assert_mentions(&services, &["slabserve.v1.Inference", "grpc.health.v1.Health"]);
}

#[tokio::test]
async fn sigterm_ends_an_idle_server_cleanly() {
    let model = Folder::tiny("llama");
    for flags in ["--threads 2", "--kernels portable"] {
        let mut daemon = Daemon::serve(&model, flags).await;
        daemon.generate(&greedy(prompt(3, 0), 2)).await;
        daemon.process.terminate();
        assert_eq!(daemon.process.ended().await.code, Some(0));
    }
}

#[tokio::test]
async fn a_loading_server_is_unavailable_and_ends_cleanly() {
    // Opening a pipe that nobody writes to never returns.
    let model = Folder::tiny("llama").without(WEIGHTS);
    assert!(Command::new("mkfifo").arg(model.file(WEIGHTS)).status().unwrap().success());
    let mut daemon = Daemon::launch(Daemon::command("").arg(model.as_ref())).await;
    assert_unavailable(&daemon).await;
    assert!(daemon.metrics().await.is_idle());
    daemon.process.terminate();
    assert_eq!(daemon.process.ended().await.code, Some(0));
}

#[tokio::test]
async fn a_draining_server_keeps_streaming_and_ends_with_its_last_stream() {
    let model = Folder::tiny("llama");
    let flags = format!("{ROOM_FOR_ENDLESS} --drain-seconds 3600");
    let mut daemon = Daemon::serve(&model, &flags).await;
    let mut open = daemon.stream(&endless(prompt(3, 0))).await;
    daemon.process.terminate();
    daemon.await_health(503).await;
    assert_unavailable(&daemon).await;

    // More tokens than there have been steps, so some were made during the drain.
    let tokens = daemon.metrics().await.steps() + 20;
    assert_eq!(take(&mut open, tokens).await.token_ids.len(), tokens);
    drop(open);
    assert_eq!(daemon.process.ended().await.code, Some(0));
}

#[tokio::test]
async fn streams_that_outlast_the_drain_end_with_an_error() {
    let model = Folder::tiny("llama");
    let mut daemon = Daemon::serve(&model, &format!("{ROOM_FOR_ENDLESS} --drain-seconds 0")).await;
    let body = json!({"prompt": "a", "ignore_eos": true, "stream": true});
    let http = daemon.post("/v1/completions", &body).await;
    let mut grpc = daemon.stream(&endless(prompt(3, 0))).await;
    daemon.process.terminate();

    let grpc_failure = async {
        loop {
            match grpc.message().await {
                Ok(message) => assert!(message.is_some(), "the stream ended cleanly"),
                Err(status) => return status,
            }
        }
    };
    let (events, status) = tokio::join!(events(http), grpc_failure);
    assert_eq!(events.last().unwrap()["error"]["code"], 503);
    assert_eq!(status.code(), Code::Unavailable);
    assert_eq!(daemon.process.ended().await.code, Some(0));
}
