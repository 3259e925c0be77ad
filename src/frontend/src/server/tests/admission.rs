//! Calls are admitted and charged before their bodies are read, on both ports.

use bytesize::ByteSize;
use hyper::client::conn::http2::handshake;
use hyper_util::rt::{TokioExecutor, TokioIo};
use reqwest::Method;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::*;
use crate::grpc::proto::{DetokenizeRequest, GetModelRequest, TokenizeRequest};
use crate::request::{Logprobs, Token};
use crate::server::harness::{Client, listen_for};
use crate::service::TenantOptions;

const TENANTS: &str = "
[tenants]
rare = { keys = 'rare', requests_per_minute = 1 }
terse = { keys = 'terse', tokens_per_minute = 100 }
busy = { keys = 'busy' }
other = { keys = 'other' }
";

async fn serve_tenants(engine: &Arc<ScriptedEngine>, options: ListenOptions) -> (Server, Client) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, TENANTS).unwrap();
    let callers = TenantOptions { tenants: Some(file.path().into()), ..TenantOptions::default() };
    let (server, client) = listen_for(callers, &options).await;
    server.open(engine.service());
    (server, client)
}

fn keyed<T>(key: &str, message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert("x-api-key", key.parse().unwrap());
    request
}

/// Sends only the headers. The status is 100 if the server asks for the body.
async fn announce(server: &Server, key: &str, path: &str, bytes: usize) -> (u16, TcpStream) {
    let mut socket = TcpStream::connect(server.http_address).await.unwrap();
    let head = format!(
        "POST {path} HTTP/1.1\r\nHost: localhost\r\nx-api-key: {key}\r\n\
         Expect: 100-continue\r\nContent-Length: {bytes}\r\n\r\n"
    );
    socket.write_all(head.as_bytes()).await.unwrap();
    let mut start = [0; "HTTP/1.1 100".len()];
    socket.read_exact(&mut start).await.unwrap();
    (str::from_utf8(&start[9..]).unwrap().parse().unwrap(), socket)
}

#[tokio::test]
async fn every_route_that_parses_is_refused_unread_past_the_rate_limit() {
    let (server, client) = serve_tenants(&ScriptedEngine::saying(""), options()).await;
    let mut grpc = client.inference();
    grpc.tokenize(keyed("rare", TokenizeRequest::default())).await.unwrap();

    let document: serde_json::Value = client.get("/openapi.json").await.json().await.unwrap();
    let paths = document["paths"].as_object().unwrap().iter();
    let paths = Vec::from_iter(paths.filter(|(_, item)| item["post"]["requestBody"].is_object()));
    assert!(paths.len() > 8);
    for (path, _) in paths {
        assert_eq!(announce(&server, "rare", path, 400_000).await.0, 429, "{path}");
        assert_eq!(announce(&server, "other", path, 400_000).await.0, 100, "{path}");
    }
    let refusals = [
        grpc.tokenize(keyed("rare", TokenizeRequest::default())).await.unwrap_err(),
        grpc.detokenize(keyed("rare", DetokenizeRequest::default())).await.unwrap_err(),
        grpc.apply_template(keyed("rare", GenerateRequest::default())).await.unwrap_err(),
        grpc.generate(keyed("rare", GenerateRequest::default())).await.unwrap_err(),
    ];
    for status in refusals {
        assert!(status.message().contains("requests_per_minute"), "{status}");
    }
    grpc.get_model(keyed("rare", GetModelRequest::default())).await.unwrap();
}

#[tokio::test]
async fn unfinished_uploads_get_only_their_own_tenants_long_bodies_refused() {
    let options = ListenOptions { body_memory: ByteSize::mib(2), ..options() };
    let (server, client) = serve_tenants(&ScriptedEngine::saying(""), options).await;
    let (status, upload) = announce(&server, "busy", "/v1/completions", 2 << 20).await;
    assert_eq!(status, 100);
    assert_eq!(announce(&server, "busy", "/v1/completions", 50_000).await.0, 429);

    let text = "a".repeat(50_000);
    let by_grpc = async |key| {
        let request =
            TokenizeRequest { text: text.clone(), add_special_tokens: false, model: None };
        client.inference().tokenize(keyed(key, request)).await
    };
    let in_chunks = async |key, text: &str| {
        let chunks = stream::iter([std::io::Result::Ok(json!({"content": text}).to_string())]);
        let request = client.request(Method::POST, "/tokenize").bearer_auth(key);
        request.body(reqwest::Body::wrap_stream(chunks)).send().await.unwrap().status()
    };
    let refusal = by_grpc("busy").await.unwrap_err();
    assert!(
        refusal.code() == Code::ResourceExhausted && refusal.message().contains("--body-memory")
    );
    assert_eq!(in_chunks("busy", &text).await, 429);
    assert_eq!(in_chunks("busy", "short").await, 200);
    assert_eq!(in_chunks("other", &text).await, 200);
    assert_eq!(by_grpc("other").await.unwrap().into_inner().token_ids.len(), text.len());

    drop(upload);
    while by_grpc("busy").await.is_err() {
        sleep(Duration::from_millis(10)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_grpc_stream_that_is_not_read_is_cancelled_and_charged() {
    let engine = ScriptedEngine::stalling_after("");
    let (_server, client) =
        serve_tenants(&engine, ListenOptions { client_seconds: 4, ..options() }).await;
    let request = || keyed("terse", GenerateRequest { prompt_ids: vec![1], ..Default::default() });
    let _unread = client.inference().generate_stream(request()).await.unwrap();
    let events = engine.latest().await.events;
    let send = |alternatives| {
        let logprobs = Some(Logprobs { chosen: 0.0, top: vec![(97, 0.5); alternatives] });
        events.send(TokenEvent::Token(Token { id: 97, logprobs }))
    };
    // One token fills the client's window. The encoder then takes a small one, hears that there is
    // no other yet, and blocks.
    for alternatives in [400_000, 1] {
        _ = send(alternatives);
        sleep(Duration::from_millis(500)).await;
    }
    (0..1000).for_each(|_| _ = send(2000));
    events.closed().await;

    let refusal = client.request(Method::POST, "/completion").bearer_auth("terse").send().await;
    assert!(refusal.unwrap().text().await.unwrap().contains("tokens_per_minute"));
}

#[tokio::test]
async fn a_grpc_connection_is_told_a_limit_on_its_streams() {
    const MAX_CONCURRENT_STREAMS: [u8; 2] = [0, 3];
    let (server, _) = listen(&options()).await;
    let mut socket = TcpStream::connect(server.grpc_address).await.unwrap();
    socket.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await.unwrap();
    let mut header = [0; 9];
    socket.read_exact(&mut header).await.unwrap();
    let mut settings = vec![0; header[2].into()];
    socket.read_exact(&mut settings).await.unwrap();
    let limit = settings.chunks(6).find_map(|it| it.strip_prefix(&MAX_CONCURRENT_STREAMS));
    assert_eq!(limit, Some(&2048_u32.to_be_bytes()[..]));
}

#[tokio::test]
async fn a_trickling_upload_is_refused_on_both_ports() {
    let options = ListenOptions { client_seconds: 2, ..options() };
    let (server, client) = serve_tenants(&ScriptedEngine::saying(""), options).await;
    // A gRPC prefix that declares 2 MiB, and then a byte at a time.
    let trickle = || {
        let rest = stream::repeat(()).then(|()| sleep(Duration::from_millis(20))).map(|()| vec![0]);
        let chunks = stream::iter([vec![0_u8, 0, 32, 0, 0]]).chain(rest);
        reqwest::Body::wrap_stream(chunks.map(std::io::Result::Ok))
    };
    let http = client.request(Method::POST, "/tokenize").bearer_auth("busy").body(trickle());
    let grpc = async {
        let (io, executor) = (TcpStream::connect(server.grpc_address).await, TokioExecutor::new());
        let (mut sender, connection) =
            handshake(executor, TokioIo::new(io.unwrap())).await.unwrap();
        tokio::spawn(connection);
        let uri = format!("http://{}/slabserve.v1.Inference/Tokenize", server.grpc_address);
        let request = hyper::Request::post(uri).header("x-api-key", "busy").body(trickle());
        sender.send_request(request.unwrap()).await.unwrap()
    };
    let (http, grpc) = tokio::join!(http.send(), grpc);
    assert_eq!(http.unwrap().status(), 408);
    let status = tonic::Status::from_header_map(grpc.headers()).unwrap();
    assert!(
        status.code() == Code::DeadlineExceeded && status.message().contains("--client-seconds")
    );
}
