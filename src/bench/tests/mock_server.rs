//! An OpenAI-style server on loopback. A `fault` field in the second request makes it misbehave.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use axum::extract::State;
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::sync::Barrier;

pub struct MockServer {
    pub url: String,
    /// Each body, with its `Authorization` header added as a field.
    pub bodies: Mutex<Vec<Value>>,
    pub most_at_once: AtomicUsize,
    open: AtomicUsize,
    concurrency: Barrier,
}

impl MockServer {
    /// Starts a server that holds its responses until `concurrency` requests are open.
    pub async fn start(concurrency: usize) -> Arc<Self> {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Arc::new(Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            bodies: Mutex::default(),
            most_at_once: AtomicUsize::new(0),
            open: AtomicUsize::new(0),
            concurrency: Barrier::new(concurrency),
        });
        let models = json!({ "data": [{ "id": "first" }, { "id": "second" }] });
        let router = Router::new()
            .route("/v1/models", get(Json(models)))
            .route("/v1/completions", post(complete))
            .route("/unlisted/v1/completions", post(complete))
            .with_state(server.clone());
        tokio::spawn(axum::serve(listener, router).into_future());
        server
    }
}

async fn complete(
    State(server): State<Arc<MockServer>>,
    headers: HeaderMap,
    Json(mut body): Json<Value>,
) -> Response {
    body["authorization"] = json!(headers.get(AUTHORIZATION).map(|key| key.to_str().unwrap()));
    let is_second = {
        let mut bodies = server.bodies.lock().unwrap();
        bodies.push(body.clone());
        bodies.len() == 2
    };
    server.most_at_once.fetch_max(server.open.fetch_add(1, SeqCst) + 1, SeqCst);
    server.concurrency.wait().await;
    server.open.fetch_sub(1, SeqCst);

    let event = |data: Value| format!("data: {data}\n\n");
    let choice = |text, reason: Option<&str>| {
        event(json!({ "choices": [{ "text": text, "finish_reason": reason }], "usage": null }))
    };
    let usage = |count| event(json!({ "choices": [], "usage": { "completion_tokens": count } }));
    let count = body["max_tokens"].as_u64().unwrap() as usize;
    let tokens = format!(": ping\n\n{}", choice("語", None).repeat(count));
    let (closing, done) = (choice("", Some("length")), "data: [DONE]\n\n".to_owned());

    let ending = match body["fault"].as_str().filter(|_| is_second) {
        Some("refuse") => return (StatusCode::TOO_MANY_REQUESTS, "queue full").into_response(),
        Some("error") => vec![event(json!({ "error": { "message": "engine died" } })), done],
        Some("garble") => vec!["data: {oops\n\n".to_owned()],
        Some("cut") => vec![],
        Some("short") => vec![closing, usage(count - 1), done],
        Some("no-usage") => vec![closing, done],
        Some("no-done") => vec![closing, usage(count)],
        _ => vec![closing, usage(count), done],
    };
    (tokens + &ending.concat()).into_response()
}
