mod limits;
mod options;

use futures_util::{TryStreamExt, stream};
use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::proto::*;
use crate::request::Failure;
use crate::server::harness::{MAX_BODY, listen, options, serve};
use crate::service::scripted::ScriptedEngine;
use crate::text::fixtures::{BOS, EOS, ids};

fn prompt(text: &str) -> GenerateRequest {
    GenerateRequest { prompt: Some(text.into()), ..GenerateRequest::default() }
}

fn chat(role: &str) -> GenerateRequest {
    let messages = vec![Message { role: role.into(), content: "a".into(), ..Message::default() }];
    GenerateRequest { messages, ..GenerateRequest::default() }
}

#[tokio::test]
async fn a_stream_adds_up_to_the_whole_reply() {
    let engine = ScriptedEngine::saying("🦊!");
    *engine.cached_tokens.lock().unwrap() = 16;
    let (_server, client) = serve(&engine).await;
    let whole = client.inference().generate(chat("user")).await.unwrap().into_inner();
    assert_eq!((&*whole.text, &*whole.finish_reason), ("🦊!", "stop"));
    assert_eq!(whole.token_ids, [ids("🦊!"), vec![EOS]].concat());
    assert_eq!(
        whole.usage,
        Some(Usage {
            prompt_tokens: 19,
            completion_tokens: 6,
            total_tokens: 25,
            cached_tokens: 16
        })
    );

    let chunks = client.inference().generate_stream(chat("user")).await.unwrap().into_inner();
    let chunks: Vec<_> = chunks.try_collect().await.unwrap();
    assert_eq!(chunks.iter().map(|chunk| &*chunk.text).collect::<String>(), whole.text);
    let (last, earlier) = chunks.split_last().unwrap();
    assert_eq!((&last.finish_reason, last.usage), (&whole.finish_reason, whole.usage));
    assert!(earlier.iter().all(|chunk| chunk.finish_reason.is_empty()));
}

#[tokio::test]
async fn zero_differs_from_unset_and_stops_and_logprobs_work() {
    let engine = ScriptedEngine::saying("ab");
    let (_server, client) = serve(&engine).await;
    let sampling =
        Sampling { temperature: Some(0.0), seed: Some(0), n_probs: Some(2), ..Sampling::default() };
    let request =
        GenerateRequest { sampling: Some(sampling), stop: vec!["b".into()], ..prompt("a") };
    let reply = client.inference().generate(request).await.unwrap().into_inner();
    assert_eq!(reply.text, "a");
    assert_eq!(
        reply.logprobs[0].top[0],
        Candidate { token_id: 97, token: b"a".into(), logprob: -0.1 }
    );
    let settled = engine.latest().await.request.sampling;
    assert_eq!((settled.temperature, settled.seed, settled.filters.top_p), (0.0, 0, 1.0));
}

#[tokio::test]
async fn a_salt_means_the_same_as_on_http() {
    let engine = ScriptedEngine::saying("");
    let (_server, client) = serve(&engine).await;
    let request = GenerateRequest { cache_salt: Some("team".into()), ..prompt("a") };
    client.inference().generate(request).await.unwrap();
    let scope = engine.latest().await.request.cache_scope;
    assert_ne!(scope, [0; 32]);

    let body = serde_json::json!({"prompt": "a", "cache_salt": "team"});
    assert_eq!(client.post("/v1/completions", &body).await.status(), 200);
    assert_eq!(engine.latest().await.request.cache_scope, scope);
}

#[tokio::test]
async fn refusals_have_the_right_codes() {
    let engine = ScriptedEngine::saying("");
    *engine.refusal.lock().unwrap() = Some(Failure::QueueFull { limit: 1 });
    let (_server, client) = serve(&engine).await;
    let by_ids = |prompt_ids| GenerateRequest { prompt_ids, ..GenerateRequest::default() };
    let cases = [
        (by_ids(vec![]), Code::InvalidArgument, "exactly one"),
        (
            GenerateRequest { prompt_ids: vec![1], ..prompt("a") },
            Code::InvalidArgument,
            "exactly one",
        ),
        (by_ids(vec![300]), Code::InvalidArgument, "prompt_ids: token id 300"),
        (chat("robot"), Code::InvalidArgument, "messages[0].role"),
        (prompt(&"x".repeat(200)), Code::InvalidArgument, "prompt is too long"),
        (prompt(&"x".repeat(MAX_BODY)), Code::ResourceExhausted, "--max-body"),
        (prompt("a"), Code::ResourceExhausted, "--max-queue"),
    ];
    for (request, code, message) in cases {
        let status = client.inference().generate_stream(request).await.unwrap_err();
        assert!(status.code() == code && status.message().contains(message), "{status}");
    }
}

#[tokio::test]
async fn tokenize_and_detokenize_undo_each_other() {
    let (_server, client) = serve(&ScriptedEngine::saying("")).await;
    let mut inference = client.inference();
    let request = TokenizeRequest { text: "語 a".into(), add_special_tokens: true, model: None };
    let token_ids = inference.tokenize(request).await.unwrap().into_inner().token_ids;
    assert_eq!(token_ids, [vec![BOS], ids("語 a")].concat());
    let text = inference
        .detokenize(DetokenizeRequest { token_ids, model: None })
        .await
        .unwrap()
        .into_inner()
        .text;
    assert_eq!(text, "<s>語 a");

    let outside =
        inference.detokenize(DetokenizeRequest { token_ids: vec![300], model: None }).await;
    assert_eq!(outside.unwrap_err().code(), Code::InvalidArgument);
}

#[tokio::test]
async fn health_follows_loading_and_the_engine() {
    let (server, client) = listen(&options()).await;
    let mut health = HealthClient::new(client.channel.clone());
    let service = |name: &str| HealthCheckRequest { service: name.into() };
    let mut watch = health.watch(service("")).await.unwrap().into_inner();
    let mut next = async || watch.message().await.unwrap().unwrap().status();
    assert_eq!(next().await, ServingStatus::NotServing);
    let loading = client.inference().get_model(GetModelRequest::default()).await;
    assert_eq!(loading.unwrap_err().code(), Code::Unavailable);

    let engine = ScriptedEngine::saying("");
    server.open(engine.service());
    assert_eq!(next().await, ServingStatus::Serving);
    let model =
        client.inference().get_model(GetModelRequest::default()).await.unwrap().into_inner();
    assert_eq!((&*model.name, model.vocab_size, model.max_sequence_tokens), ("tiny", 300, 128));

    *engine.illness.lock().unwrap() = Some(Failure::Internal("dead".into()));
    let checked = health.check(service("slabserve.v1.Inference")).await.unwrap();
    assert_eq!(checked.get_ref().status(), ServingStatus::NotServing);
    assert_eq!(health.check(service("other")).await.unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
async fn both_versions_of_reflection_list_the_service() {
    let (_server, client) = listen(&options()).await;
    macro_rules! check {
        ($version:ident) => {{
            use tonic_reflection::pb::$version::*;
            let list = server_reflection_request::MessageRequest::ListServices(String::new());
            let request =
                ServerReflectionRequest { host: String::new(), message_request: Some(list) };
            let mut reflection =
                server_reflection_client::ServerReflectionClient::new(client.channel.clone());
            let replies = reflection.server_reflection_info(stream::iter([request])).await.unwrap();
            let reply = replies.into_inner().message().await.unwrap();
            assert!(format!("{reply:?}").contains("slabserve.v1.Inference"));
        }};
    }
    check!(v1);
    check!(v1alpha);
}
