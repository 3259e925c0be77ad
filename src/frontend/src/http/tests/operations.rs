use futures_util::stream;
use reqwest::Method;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::*;
use crate::request::Failure;
use crate::server::Server;
use crate::server::harness::{MAX_BODY, listen, options, serve, status_and_json};
use crate::service::Settings;
use crate::service::scripted::ScriptedEngine;

async fn raw_post(server: &Server, declared_length: usize, body: &str) -> TcpStream {
    let mut socket = TcpStream::connect(server.http_address).await.unwrap();
    let head = format!(
        "POST {COMPLETIONS} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {declared_length}"
    );
    socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await.unwrap();
    socket
}

#[tokio::test]
async fn health_says_loading_then_ok() {
    let (server, client) = listen(&options()).await;
    let loading =
        json!({"error": {"code": 503, "message": "Loading model", "type": "unavailable_error"}});
    for path in ["/health", "/v1/health", "/v1/models"] {
        assert_eq!(status_and_json(client.get(path).await).await, (503, loading.clone()));
    }
    assert_eq!(client.post(CHAT, &body(json!({}))).await.status(), 503);
    for method in [Method::GET, Method::HEAD] {
        assert_eq!(client.request(method, "/metrics").send().await.unwrap().status(), 200);
    }

    server.open(ScriptedEngine::saying("").service());
    assert_eq!(status_and_json(client.get("/health").await).await, (200, json!({"status": "ok"})));
    assert_eq!(status_and_json(client.get("/v1/models").await).await.1["data"][0]["id"], "tiny");
}

#[tokio::test]
async fn a_dead_engine_is_unhealthy() {
    let engine = ScriptedEngine::saying("");
    let (_server, client) = serve(&engine).await;
    *engine.illness.lock().unwrap() = Some(Failure::Internal("dead".into()));
    assert_eq!(client.get("/health").await.status(), 503);
}

#[tokio::test]
async fn a_full_queue_says_when_to_retry_and_is_healthy() {
    let engine = ScriptedEngine::saying("");
    let (_server, client) = serve(&engine).await;
    *engine.refusal.lock().unwrap() = Some(Failure::QueueFull { limit: 1 });
    let response = client.post(CHAT, &body(json!({"stream": true}))).await;
    assert_eq!(response.status(), 429);
    assert_eq!(response.headers()["retry-after"], "1");
    assert_eq!(client.get("/health").await.status(), 200);
}

#[tokio::test]
async fn a_client_that_leaves_cancels_its_request() {
    for (streamed, said) in [(false, ""), (false, "a"), (true, ""), (true, "a")] {
        let engine = ScriptedEngine::stalling_after(said);
        let (server, _) = serve(&engine).await;
        let body = json!({"prompt": "a", "stream": streamed}).to_string();
        let socket = raw_post(&server, body.len(), &body).await;
        let submission = engine.latest().await;
        drop(socket);
        submission.events.closed().await;
    }
}

#[tokio::test]
async fn an_oversized_body_gets_413_however_it_is_sent() {
    let (server, client) = serve(&ScriptedEngine::saying("")).await;
    let oversized = " ".repeat(4 * MAX_BODY);
    for sent in ["", &oversized] {
        let mut socket = raw_post(&server, oversized.len(), sent).await;
        let mut status_line = [0; 12];
        socket.read_exact(&mut status_line).await.unwrap();
        assert_eq!(&status_line, b"HTTP/1.1 413");
    }
    let chunked = reqwest::Body::wrap_stream(stream::iter([std::io::Result::Ok(oversized)]));
    let response = client.request(Method::POST, CHAT).body(chunked).send().await.unwrap();
    assert_eq!(status_and_json(response).await.1["error"]["code"], 413);
}

#[tokio::test]
async fn wrong_paths_and_methods_get_json_errors() {
    let (_server, client) = listen(&options()).await;
    for (path, expected) in [("/nowhere", 404), (CHAT, 405)] {
        let (status, json) = status_and_json(client.get(path).await).await;
        assert_eq!((status, &json["error"]["code"]), (expected, &json!(expected)));
    }
}

#[tokio::test]
async fn a_wrong_base_url_or_another_servers_field_gets_the_way_out() {
    let (_server, client) = crate::server::harness::serve(&ScriptedEngine::saying("")).await;
    let cases = [
        ("/v1/v1/messages", json!({}), "leave /v1 out"),
        ("/messages", json!({}), "add /v1"),
        ("/api/chat", json!({}), "/v1/chat/completions"),
        ("/nowhere", json!({}), "/openapi.json"),
        (RESPONSES, json!({"input": "a", "conversation": "c"}), "use previous_response_id"),
        (CHAT, body(json!({"format": "json"})), "use response_format"),
    ];
    for (path, request, advice) in cases {
        let (_, json) = status_and_json(client.post(path, &request).await).await;
        assert!(json["error"]["message"].as_str().unwrap().contains(advice), "{json}");
    }
}

#[tokio::test]
async fn the_model_is_found_by_its_id_however_slashes_are_written() {
    for name in ["acme/tiny", "/models/tiny"] {
        let (server, client) = listen(&options()).await;
        let settings = Settings { model_name: name.into(), ..Settings::default() };
        server.open(ScriptedEngine::saying("").service_with(&[], settings));
        let get = async |path: &str| status_and_json(client.get(path).await).await;
        let listed = get("/v1/models").await.1["data"][0].take();
        for id in [name, &name.replace('/', "%2F")] {
            assert_eq!(get(&format!("/v1/models/{id}")).await, (200, listed.clone()));
        }
        for id in ["tiny", "%FF"] {
            assert_eq!(get(&format!("/v1/models/{id}")).await.1["error"]["code"], 404);
        }
    }
}
