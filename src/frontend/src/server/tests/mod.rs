mod admission;
mod cross_site;
mod edge;
mod gzip;
mod keys;
mod models;

use futures_util::stream;
use serde_json::json;
use tonic::Code;

use super::harness::{frames, listen, options, serve, tenants};
use super::*;
use crate::grpc::proto::GenerateRequest;
use crate::request::{FinishReason, TokenEvent};
use crate::service::scripted::ScriptedEngine;

#[tokio::test]
async fn a_taken_port_is_named_with_its_flag() {
    let first = listen(&options()).await.0;
    let grpc_port = first.grpc_address.port();
    let error =
        Server::start(&ListenOptions { grpc_port, ..options() }, tenants(Default::default()))
            .await
            .err()
            .unwrap();
    assert!(error.to_string().contains(&format!(":{grpc_port} (see --host and --grpc-port)")));
}

#[tokio::test]
async fn draining_refuses_new_work_and_lets_open_streams_finish() {
    let engine = ScriptedEngine::stalling_after("a");
    let (server, client) = serve(&engine).await;
    let body = json!({"prompt": "a", "stream": true});
    let open = client.post("/v1/completions", &body).await;

    let stopped = tokio::spawn(server.run_until(stream::iter([()])));
    while client.get("/health").await.status() != 503 {}
    assert_eq!(client.post("/v1/completions", &body).await.status(), 503);

    engine.latest().await.events.send(TokenEvent::Finished(FinishReason::Stop)).unwrap();
    assert_eq!(frames(open).await.last().unwrap(), "[DONE]");
    stopped.await.unwrap().unwrap();
}

#[tokio::test]
async fn the_drain_deadline_ends_streams_with_an_error() {
    let (server, client) = listen(&ListenOptions { drain_seconds: 0, ..options() }).await;
    server.open(ScriptedEngine::stalling_after("").service());
    let http = client.post("/v1/completions", &json!({"prompt": "a", "stream": true})).await;
    let request = GenerateRequest { prompt_ids: vec![1], ..GenerateRequest::default() };
    let mut grpc = client.inference().generate_stream(request).await.unwrap().into_inner();

    server.run_until(stream::iter([()])).await.unwrap();
    assert_eq!(frames(http).await.last().unwrap()["error"]["code"], 503);
    assert_eq!(grpc.message().await.unwrap_err().code(), Code::Unavailable);
}

#[tokio::test]
async fn a_second_signal_ends_the_drain_at_once() {
    let (server, client) = serve(&ScriptedEngine::stalling_after("")).await;
    let open = client.post("/v1/completions", &json!({"prompt": "a", "stream": true})).await;
    let stopped = timeout(Duration::from_secs(30), server.run_until(stream::iter([(), ()])));
    stopped.await.unwrap().unwrap();
    assert_eq!(frames(open).await.last().unwrap()["error"]["code"], 503);
}

#[tokio::test]
async fn a_lame_duck_fails_health_checks_but_still_serves() {
    let (server, client) = listen(&ListenOptions { lame_duck_seconds: 600, ..options() }).await;
    server.open(ScriptedEngine::saying("a").service());
    let _stopped = tokio::spawn(server.run_until(stream::iter([()])));
    while client.get("/health").await.status() != 503 {}
    assert_eq!(client.post("/v1/completions", &json!({"prompt": "a"})).await.status(), 200);
}

#[tokio::test(start_paused = true)]
async fn an_engine_that_stays_dead_ends_the_server() {
    let engine = ScriptedEngine::saying("");
    let (server, _client) = serve(&engine).await;
    let mut stopped = std::pin::pin!(server.run_until(stream::pending()));
    assert!(timeout(Duration::from_mins(5), &mut stopped).await.is_err());
    *engine.illness.lock().unwrap() = Some(crate::request::Failure::Unavailable("dead".into()));
    assert_eq!(stopped.await.unwrap_err().to_string(), "dead");
}

#[tokio::test]
async fn a_drain_reaches_the_requests_of_a_model_that_was_replaced() {
    let (server, client) = listen(&ListenOptions { drain_seconds: 0, ..options() }).await;
    server.open(ScriptedEngine::stalling_after("").service());
    let open = client.post("/v1/completions", &json!({"prompt": "a", "stream": true})).await;

    server.open(ScriptedEngine::saying("new").service());
    let reply = client.post("/completion", &json!({"prompt": "a"})).await;
    assert_eq!(reply.json::<serde_json::Value>().await.unwrap()["content"], "new");

    server.run_until(stream::iter([()])).await.unwrap();
    assert_eq!(
        frames(open).await.last().unwrap()["error"]["message"],
        "the server is shutting down"
    );
}
