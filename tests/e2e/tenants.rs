//! Keys, shares and limits on the real daemon.

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use reqwest::Response;
use serde_json::{Value, json};
use slabserve_frontend::grpc::proto::{GenerateRequest, GetModelRequest};
use tonic::{Code, Request};

use crate::harness::{
    Daemon, Folder, Metrics, ROOM_FOR_ENDLESS, assert_mentions, collect, endless, greedy, prompt,
};

const TENANTS: &str = "\
[tenants.heavy]
keys = ['sk-heavy']
weight = 3
[tenants.light]
keys = ['sk-light']
[tenants.plain]
keys = ['sk-plain']
[tenants.narrow]
keys = ['sk-narrow']
max_concurrent = 1
max_queued = 1
[tenants.rare]
keys = ['sk-rare']
requests_per_minute = 1
[tenants.terse]
keys = ['sk-terse']
tokens_per_minute = 10
[tenants.operator]
keys = ['sk-operator']
admin = true
";

async fn serve(flags: &str) -> (Folder, Daemon) {
    let model = Folder::tiny("llama").with_text("tenants.toml", TENANTS);
    let mut command = Daemon::command(&format!("-m . --tenants tenants.toml {flags}"));
    let daemon = Daemon::launch(command.current_dir(&model)).await.ready().await;
    (model, daemon)
}

fn keyed<T>(key: &str, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {key}").parse().unwrap());
    request
}

async fn ask(daemon: &Daemon, key: &str, max_tokens: usize) -> Response {
    let body = json!({"prompt": prompt(40, 0), "max_tokens": max_tokens, "ignore_eos": true});
    daemon.posting("/v1/completions").bearer_auth(key).json(&body).send().await.unwrap()
}

fn generated(metrics: &Metrics, tenant: &str) -> f64 {
    metrics.value(&format!(r#"generated_tokens_total{{tenant="{tenant}"}}"#))
}

#[tokio::test]
async fn every_route_but_the_operators_needs_a_key() {
    let (_model, daemon) = serve("").await;
    let document: Value = daemon.get("/openapi.json").await.json().await.unwrap();
    let mut open = Vec::new();
    for (path, item) in document["paths"].as_object().unwrap() {
        let is_post = item["post"].is_object();
        let response =
            if is_post { daemon.post(path, &json!({})).await } else { daemon.get(path).await };
        open.extend((response.status() != 401).then_some(path.as_str()));
    }
    assert_eq!(
        open.join(" "),
        "/health /v1/health /metrics /pool / /page.css /page.js /openapi.json"
    );

    assert_eq!(ask(&daemon, "sk-heav", 1).await.status(), 401);
    assert_eq!(ask(&daemon, "sk-heavy", 1).await.status(), 200);
    let by_header =
        daemon.posting("/tokenize").header("x-api-key", "sk-light").body(r#"{"content": "a"}"#);
    assert_eq!(by_header.send().await.unwrap().status(), 200);
    let refusal: Value = daemon.post("/v1/messages", &json!({})).await.json().await.unwrap();
    assert_eq!([&refusal["type"], &refusal["error"]["type"]], ["error", "authentication_error"]);

    let refusal =
        daemon.grpc().get_model(keyed("sk-heav", GetModelRequest::default())).await.unwrap_err();
    assert_eq!(refusal.code(), Code::Unauthenticated);
    daemon.grpc().get_model(keyed("sk-light", GetModelRequest::default())).await.unwrap();
    assert!(!daemon.process.log().contains("sk-"));
}

#[tokio::test]
async fn a_tenant_sees_nothing_of_anothers_prompts() {
    let (_model, daemon) = serve(ROOM_FOR_ENDLESS).await;
    let mut hits = Vec::new();
    for key in ["sk-heavy", "sk-light", "sk-heavy"] {
        let reply: Value = ask(&daemon, key, 1).await.json().await.unwrap();
        hits.push(reply["usage"]["prompt_tokens_details"]["cached_tokens"].clone());
    }
    assert_eq!(hits, [0, 0, 32]);

    let _open =
        daemon.grpc().generate_stream(keyed("sk-heavy", endless(prompt(9, 0)))).await.unwrap();
    for (key, is_busy) in [("sk-heavy", true), ("sk-light", false)] {
        let slots = daemon.getting("/slots").bearer_auth(key).send().await.unwrap();
        assert_eq!(slots.json::<Value>().await.unwrap()[0]["is_processing"], is_busy);
    }
}

#[tokio::test]
async fn only_a_local_caller_or_an_admin_sees_tenants_in_the_metrics() {
    let (_model, daemon) = serve("--metrics-compat vllm").await;
    for (key, tokens) in [("sk-heavy", 2), ("sk-light", 3)] {
        assert_eq!(ask(&daemon, key, tokens).await.status(), 200);
    }
    assert_eq!(generated(&daemon.metrics().await, "heavy"), 2.0);
    for header in ["forwarded", "x-forwarded-for"] {
        let proxied = async |path: &str, key: &str| {
            let request = daemon.getting(path).header(header, "for=192.0.2.1").bearer_auth(key);
            request.send().await.unwrap().text().await.unwrap()
        };
        let labelled = Metrics::parse(&proxied("/metrics", "sk-operator").await);
        assert_eq!(generated(&labelled, "light"), 3.0);
        for key in ["wrong", "sk-light"] {
            let summed = Metrics::parse(&proxied("/metrics", key).await);
            assert_eq!(summed.count("generated_tokens_total"), 5);
            for path in ["/metrics", "/pool", "/health", "/", "/openapi.json"] {
                assert!(!proxied(path, key).await.contains("heavy"), "{path}");
            }
        }
    }
}

#[tokio::test]
async fn each_limit_refuses_with_its_name_and_a_time_to_retry() {
    let (_model, daemon) = serve(ROOM_FOR_ENDLESS).await;
    let open =
        async || daemon.grpc().generate_stream(keyed("sk-narrow", endless(prompt(9, 0)))).await;
    let _held = [open().await.unwrap(), open().await.unwrap()];
    daemon.await_metrics(|it| (it.running(), it.waiting()) == (1, 1)).await;
    for key in ["sk-rare", "sk-terse"] {
        assert_eq!(ask(&daemon, key, 5).await.status(), 200);
    }

    // The 45 tokens take four and a half minutes to replenish, and one minute's worth may be owed.
    let cases = [
        ("sk-narrow", "max_queued", 1),
        ("sk-rare", "requests_per_minute", 60),
        ("sk-terse", "tokens_per_minute", 210),
    ];
    for (key, setting, longest) in cases {
        let response = ask(&daemon, key, 1).await;
        let wait: u64 = response.headers()["retry-after"].to_str().unwrap().parse().unwrap();
        assert!(response.status() == 429 && (1..=longest).contains(&wait), "{key}: {wait}");
        assert_mentions(&response.text().await.unwrap(), &[setting]);
        let status = daemon.grpc().generate(keyed(key, greedy(prompt(9, 0), 1))).await.unwrap_err();
        assert!(
            status.code() == Code::ResourceExhausted
                && status.metadata().contains_key("retry-after")
        );
    }
    assert_eq!(ask(&daemon, "sk-light", 1).await.status(), 200);
}

#[tokio::test]
async fn sighup_reads_the_file_again_unless_it_is_bad() {
    let (model, daemon) = serve("").await;
    let model = model.with_text("tenants.toml", &TENANTS.replace("weight = 3", "weight = 'x'"));
    daemon.process.signal("HUP");
    assert_mentions(
        &daemon.process.logged("keeping the old tenants").await,
        &["tenants.toml: line 3"],
    );
    assert_eq!(ask(&daemon, "sk-heavy", 1).await.status(), 200);

    let _model = model.with_text("tenants.toml", "[tenants.new]\nkeys = ['sk-new']\n[owners.new]");
    daemon.process.signal("HUP");
    daemon.process.logged("reloaded the tenants").await;
    assert_mentions(&daemon.process.log(), &["ignoring line 3"]);
    assert_eq!(ask(&daemon, "sk-heavy", 1).await.status(), 401);
    assert_eq!(ask(&daemon, "sk-new", 2).await.status(), 200);
    assert_eq!(generated(&daemon.metrics().await, "new"), 2.0);
}

#[tokio::test]
async fn a_request_behind_200_of_another_tenants_runs_at_once() {
    let (_model, daemon) = serve(&format!("--parallel 2 --max-queue 200 {ROOM_FOR_ENDLESS}")).await;
    let open = async |key| daemon.grpc().generate_stream(keyed(key, endless(prompt(9, 0)))).await;
    let mut flood = Vec::new();
    for _ in 0..202 {
        flood.push(open("sk-heavy").await.unwrap());
    }
    assert_eq!(open("sk-heavy").await.unwrap_err().code(), Code::ResourceExhausted);
    let mut late = open("sk-light").await.unwrap().into_inner();
    // No request here ends by itself, so one of the flood has to be preempted and join the queue.
    assert_eq!(late.next().await.unwrap().unwrap().token_ids.len(), 1);
    assert_eq!(daemon.metrics().await.waiting(), 201);
}

#[tokio::test]
async fn backlogged_tenants_are_served_three_to_one() {
    let (_model, daemon) = serve(&format!("--parallel 4 {ROOM_FOR_ENDLESS}")).await;
    let open = async |key, request| {
        daemon.grpc().generate_stream(keyed(key, request)).await.unwrap().into_inner()
    };
    // These requests keep the batch full until both backlogs are in place.
    let plugs = join_all([(); 4].map(|()| open("sk-plain", endless(prompt(9, 0))))).await;
    let request = |at: usize| GenerateRequest {
        sampling: None,
        ..greedy(prompt(10 + at % 7, at), 40 + at % 11)
    };
    let backlog = join_all((0..400).map(|at| open(["sk-heavy", "sk-light"][at % 2], request(at))));
    let replies = backlog.await.into_iter().enumerate();
    let replies: FuturesUnordered<_> =
        replies.map(async |(at, it)| (at % 2, collect(it).await)).collect();
    drop(plugs);

    // Both are still backlogged when this many have ended.
    let mut served = [0, 0];
    for (tenant, reply) in replies.take(200).collect::<Vec<_>>().await {
        served[tenant] += reply.token_ids.len();
    }
    let ratio = served[0] as f64 / served[1] as f64;
    println!("weights of 3 and 1 gave {ratio:.3} to 1");
    assert!((2.7..3.3).contains(&ratio), "{ratio}");
}

#[tokio::test]
async fn a_request_fails_once_it_has_queued_too_long() {
    let (_model, daemon) = serve(&format!("--queue-seconds 1 {ROOM_FOR_ENDLESS}")).await;
    let request = keyed("sk-narrow", endless(prompt(9, 0)));
    let _running = daemon.grpc().generate_stream(request).await.unwrap();
    let response = ask(&daemon, "sk-narrow", 1).await;
    assert_eq!(response.status(), 503);
    assert_mentions(&response.text().await.unwrap(), &["--queue-seconds"]);
    daemon.await_metrics(|it| (it.running(), it.waiting()) == (1, 0)).await;
}
