//! A refusal comes before any streaming, names its cause, and affects no other request.

use reqwest::Response;
use serde_json::{Value, json};
use slabserve_frontend::grpc::proto::GenerateRequest;
use tonic::Code;

use crate::harness::{
    Ask, Daemon, Folder, ROOM_FOR_ENDLESS, VOCABULARY, assert_mentions, collect, endless, greedy,
    prompt,
};

async fn assert_http_refusal(response: Response, status: u16, mentions: &[&str]) {
    assert_eq!(response.status(), status, "{mentions:?}");
    let body: Value = response.json().await.unwrap();
    assert_mentions(body["error"]["message"].as_str().unwrap(), mentions);
}

async fn assert_grpc_refusal(
    daemon: &Daemon,
    request: GenerateRequest,
    code: Code,
    mentions: &[&str],
) {
    let status = daemon.grpc().generate_stream(request).await.unwrap_err();
    assert_eq!(status.code(), code, "{status}");
    assert_mentions(status.message(), mentions);
}

#[tokio::test]
async fn bad_input_is_named_with_its_limit_and_never_reaches_the_model() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "--ctx-size 512").await;
    let long_chat = json!([{"role": "user", "content": "🦊".repeat(200)}]);
    let over_http: [(_, _, &[_]); _] = [
        ("completions", json!({"prompt": [5, VOCABULARY]}), &["prompt", "of 320"]),
        ("completions", json!({"prompt": [5, -1]}), &["prompt"]),
        ("completions", json!({"prompt": ""}), &["prompt", "empty"]),
        ("completions", json!({"prompt": prompt(512, 0)}), &["prompt", "in 512"]),
        ("completions", json!({"prompt": "a", "top_p": 2}), &["top_p", "0 and 1"]),
        ("completions", json!({"prompt": "a", "logprobs": 21}), &["logprobs", "20"]),
        ("completions", json!({"prompt": "a", "temperature": 1e300}), &["temperature"]),
        ("chat/completions", json!({"messages": long_chat}), &["messages", "in 512"]),
    ];
    for (route, mut body, mentions) in over_http {
        body["stream"] = true.into();
        assert_http_refusal(daemon.post(&format!("/v1/{route}"), &body).await, 400, mentions).await;
    }
    let malformed = daemon.posting("/v1/completions").body(r#"{"prompt": "#).send().await;
    assert_http_refusal(malformed.unwrap(), 400, &["body", "JSON"]).await;

    let over_grpc: [(_, &[_]); _] = [
        (greedy(vec![5, VOCABULARY], 1), &["prompt_ids", "of 320"]),
        (greedy(vec![u32::MAX], 1), &["prompt_ids", "of 320"]),
        (greedy(prompt(600, 0), 1), &["prompt_ids", "600", "in 512"]),
        (greedy(vec![5], 1).sampled(json!({"min_p": -1})), &["min_p", "0 and 1"]),
    ];
    for (request, mentions) in over_grpc {
        assert_grpc_refusal(&daemon, request, Code::InvalidArgument, mentions).await;
    }

    assert_eq!(daemon.metrics().await.steps(), 0);
    let at_both_limits = greedy(vec![VOCABULARY - 1; 511], 9);
    assert_eq!(daemon.generate(&at_both_limits).await.token_ids.len(), 1);
}

#[tokio::test]
async fn a_full_queue_refuses_one_more_and_still_serves_those_in_it() {
    let model = Folder::tiny("llama");
    let flags = format!("{ROOM_FOR_ENDLESS} --parallel 1 --max-queue 2");
    let daemon = Daemon::serve(&model, &flags).await;
    let running = daemon.stream(&endless(prompt(3, 0))).await;
    let request = greedy(prompt(3, 1), 5);
    let queued = [daemon.stream(&request).await, daemon.stream(&request).await];

    let refusal = daemon.post("/v1/completions", &json!({"prompt": "a", "stream": true})).await;
    assert!(refusal.headers()["retry-after"].to_str().unwrap().parse::<u32>().is_ok());
    assert_http_refusal(refusal, 429, &["--max-queue", "2"]).await;
    assert_grpc_refusal(&daemon, request, Code::ResourceExhausted, &["--max-queue"]).await;
    assert_eq!(daemon.get("/health").await.status(), 200);

    drop(running);
    for stream in queued {
        assert_eq!(collect(stream).await.token_ids.len(), 5);
    }
    assert_eq!(daemon.metrics().await.ended("rejected"), 2);
}

#[tokio::test]
async fn a_body_over_the_limit_is_refused() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "--max-body 4KiB").await;
    let text = "a".repeat(5000);
    let refusal = daemon.post("/v1/completions", &json!({"prompt": text})).await;
    assert_http_refusal(refusal, 413, &["--max-body", "4096"]).await;
    let request = GenerateRequest { prompt: Some(text), ..GenerateRequest::default() };
    assert_grpc_refusal(&daemon, request, Code::ResourceExhausted, &["--max-body"]).await;
}

#[tokio::test]
async fn a_body_the_size_of_a_photo_is_read() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "").await;
    let body = json!({"prompt": "Hi", "max_tokens": 0, "attachment": "A".repeat(8 << 20)});
    let reply = daemon.post_ok("/v1/completions", &body).await;
    assert_eq!(reply["choices"][0]["finish_reason"], "length");
}

#[tokio::test]
async fn without_a_template_only_chats_are_refused() {
    let model = Folder::tiny("llama").without("tokenizer_config.json");
    let daemon = Daemon::serve(&model, "-n 1").await;
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}]});
    assert_http_refusal(daemon.post("/v1/chat/completions", &chat).await, 400, &["template"]).await;
    daemon.post_ok("/v1/completions", &json!({"prompt": "Hi"})).await;
}

#[tokio::test]
async fn the_replies_of_one_call_are_queued_together_or_not_at_all() {
    let model = Folder::tiny("llama");
    let flags = format!("{ROOM_FOR_ENDLESS} --parallel 1 --max-queue 3");
    let daemon = Daemon::serve(&model, &flags).await;
    let ask = async |body: Value| daemon.post("/v1/completions", &body).await;
    assert_http_refusal(
        ask(json!({"prompt": "a", "n": 128})).await,
        400,
        &["n: 128", "--max-queue"],
    )
    .await;
    assert_http_refusal(
        ask(json!({"prompt": vec!["a"; 5]})).await,
        400,
        &["prompt: 5", "--max-queue"],
    )
    .await;

    let running = daemon.stream(&endless(prompt(3, 0))).await;
    assert_http_refusal(ask(json!({"prompt": "a", "n": 4})).await, 429, &["--max-queue"]).await;
    let queued = ask(json!({"prompt": "a", "n": 3, "max_tokens": 1, "stream": true})).await;
    assert_eq!(queued.status(), 200);
    daemon.await_metrics(|now| now.waiting() == 3).await;
    drop(running);
    assert_eq!(queued.text().await.unwrap().matches(r#""finish_reason":""#).count(), 3);
}

#[tokio::test]
async fn a_list_that_an_idle_pool_and_the_queue_cannot_hold_is_not_worth_a_retry() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "--kv-tokens 256 --parallel 4 --max-queue 1").await;
    let prompts = [0, 1, 2].map(|variant| prompt(200, variant));
    let refusal = daemon.post("/v1/completions", &json!({"prompt": prompts})).await;
    assert_http_refusal(refusal, 400, &["prompt: 3", "--max-queue"]).await;
    daemon.await_metrics(|now| now.is_idle()).await;
}
