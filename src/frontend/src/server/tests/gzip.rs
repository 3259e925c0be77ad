//! Compressed bodies work on both ports, and count at their expanded size.

use std::io::Write;

use bytesize::ByteSize;
use flate2::Compression;
use flate2::write::GzEncoder;
use reqwest::Method;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::codec::CompressionEncoding::Gzip;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use super::*;
use crate::grpc::proto::{GetModelRequest, TokenizeRequest};
use crate::server::harness::Client;

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

async fn post(client: &Client, encoding: &str, body: Vec<u8>) -> (u16, String) {
    let request = client.request(Method::POST, "/tokenize").header("content-encoding", encoding);
    let response = request.body(body).send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

fn padded(bytes: usize) -> Vec<u8> {
    let body = r#"{"content":"a"}"#;
    gzip(&(body.to_owned() + &" ".repeat(bytes - body.len())))
}

async fn tokenize(client: &Client, bytes: usize) -> Result<usize, tonic::Status> {
    let request =
        TokenizeRequest { text: "a".repeat(bytes), add_special_tokens: false, model: None };
    let response = client.inference().send_compressed(Gzip).tokenize(request).await?;
    Ok(response.into_inner().token_ids.len())
}

#[tokio::test]
async fn a_gzip_body_works_up_to_the_limit_once_expanded() {
    let (server, client) =
        listen(&ListenOptions { max_body: ByteSize::kb(100), ..options() }).await;
    server.open(ScriptedEngine::saying("").service());
    let answer = (200, r#"{"tokens":[97]}"#.to_owned());
    assert_eq!(post(&client, "gzip", padded(100_000)).await, answer);
    assert_eq!(
        post(&client, "GZIP", [gzip(r#"{"content":"#), gzip(r#""a"}"#)].concat()).await,
        answer
    );
    for (encoding, body, status, named) in [
        ("gzip", padded(100_001), 413, "--max-body"),
        ("gzip", padded(100)[..20].to_vec(), 400, "not valid gzip"),
        ("br", padded(100), 415, "Content-Encoding"),
    ] {
        let (got, text) = post(&client, encoding, body).await;
        assert!(got == status && text.contains(named), "{got} {text}");
    }

    assert_eq!(tokenize(&client, 3).await.unwrap(), 3);
    let refusal = tokenize(&client, 100_001).await.unwrap_err();
    assert!(refusal.code() == Code::ResourceExhausted && refusal.message().contains("--max-body"));
    let model =
        client.inference().send_compressed(Gzip).get_model(GetModelRequest::default()).await;
    assert_eq!(model.unwrap().into_inner().name, "tiny");
    let mut health = HealthClient::new(client.channel.clone()).send_compressed(Gzip);
    health.check(HealthCheckRequest::default()).await.unwrap();
}

#[tokio::test]
async fn expanded_and_stored_bytes_count_in_the_budget_for_bodies() {
    let (server, client) =
        listen(&ListenOptions { body_memory: ByteSize::mib(1), ..options() }).await;
    server.open(ScriptedEngine::saying("").service());
    let long = json!({"input": [{"role": "user", "content": "a", "pad": "x".repeat(100_000)}]});
    let stored: serde_json::Value = client.post("/v1/responses", &long).await.json().await.unwrap();

    let mut upload = tokio::net::TcpStream::connect(server.http_address).await.unwrap();
    let head = "POST /tokenize HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\n\
                Content-Length: 1048576\r\n\r\n";
    upload.write_all(head.as_bytes()).await.unwrap();
    upload.read_u8().await.unwrap();

    assert_eq!(post(&client, "gzip", padded(1000)).await.0, 200);
    assert_eq!(post(&client, "gzip", padded(100_000)).await.0, 429);
    assert!(tokenize(&client, 100_000).await.unwrap_err().message().contains("--body-memory"));
    let next = json!({"input": "b", "previous_response_id": stored["id"]});
    assert_eq!(client.post("/v1/responses", &next).await.status(), 429);
}

#[tokio::test]
async fn a_grpc_reply_is_compressed_only_if_its_request_was() {
    let (_server, client) = serve(&ScriptedEngine::saying("")).await;
    let accepting = client.inference().accept_compressed(Gzip);
    for (mut grpc, is_gzip) in [(accepting.clone(), false), (accepting.send_compressed(Gzip), true)]
    {
        let reply =
            grpc.tokenize(TokenizeRequest { text: "abc".into(), ..Default::default() }).await;
        let (headers, reply, _) = reply.unwrap().into_parts();
        assert_eq!((headers.contains_key("grpc-encoding"), reply.token_ids.len()), (is_gzip, 3));
    }
}
