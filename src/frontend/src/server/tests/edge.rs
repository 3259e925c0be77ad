use reqwest::Method;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};

use super::*;
use crate::grpc::proto::GetModelRequest;
use crate::grpc::proto::inference_client::InferenceClient;

/// Options for a new certificate for `localhost`, and that certificate.
fn secured(folder: &tempfile::TempDir) -> (ListenOptions, String) {
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let [certificate, key] = ["cert.pem", "key.pem"].map(|name| folder.path().join(name));
    std::fs::write(&certificate, made.cert.pem().replace('\n', "\r\n")).unwrap();
    std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    (
        ListenOptions { tls_cert: Some(certificate), tls_key: Some(key), ..options() },
        made.cert.pem(),
    )
}

#[tokio::test]
async fn both_ports_speak_tls_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let (options, pem) = secured(&folder);
    let (server, plain) = listen(&options).await;
    server.open(ScriptedEngine::saying("").service());

    let trusted = reqwest::Certificate::from_pem(pem.as_bytes()).unwrap();
    let https = reqwest::Client::builder().no_proxy().tls_certs_only([trusted]).build().unwrap();
    let health = https.get(format!("https://localhost:{}/health", server.http_address.port()));
    assert_eq!(health.send().await.unwrap().status(), 200);

    let tls =
        ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)).domain_name("localhost");
    let endpoint = Endpoint::from_shared(format!("https://{}", server.grpc_address)).unwrap();
    let mut grpc = InferenceClient::new(endpoint.tls_config(tls).unwrap().connect_lazy());
    assert_eq!(grpc.get_model(GetModelRequest::default()).await.unwrap().into_inner().name, "tiny");

    assert!(plain.request(Method::GET, "/health").send().await.is_err());
    assert!(plain.inference().get_model(GetModelRequest::default()).await.is_err());
}

#[tokio::test]
async fn a_bad_certificate_or_key_is_named() {
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [ours, other] = folders.each_ref().map(|folder| secured(folder).0);
    let cases = [
        (&ours.tls_cert, &other.tls_key, "--tls-key does not go with"),
        (&ours.tls_key, &ours.tls_key, "holds no certificate"),
        (&ours.tls_cert, &ours.tls_cert, "cannot read --tls-key"),
    ];
    for (certificate, key, problem) in cases {
        let options =
            ListenOptions { tls_cert: certificate.clone(), tls_key: key.clone(), ..options() };
        let error = Server::start(&options, tenants(Default::default())).await.err().unwrap();
        assert!(error.to_string().contains(problem), "{error}");
    }
}

#[tokio::test]
async fn cors_is_off_unless_asked_for() {
    let origin = "https://a.example";
    let cases = [
        (None, None),
        (Some("https://b.example"), None),
        (Some(origin), Some(origin)),
        (Some("*"), Some("*")),
    ];
    for (allowed, answer) in cases {
        let cors_origin = Vec::from_iter(allowed.map(|it: &str| it.parse().unwrap()));
        let (_server, client) = listen(&ListenOptions { cors_origin, ..options() }).await;
        let preflight = client.request(Method::OPTIONS, "/v1/completions").header("origin", origin);
        let response =
            preflight.header("access-control-request-method", "POST").send().await.unwrap();
        let header = response.headers().get("access-control-allow-origin");
        assert_eq!(header.map(|it| it.to_str().unwrap()), answer);
    }
}

#[tokio::test]
async fn a_client_that_falls_silent_is_disconnected() {
    let folder = tempfile::tempdir().unwrap();
    let (plain, _) = listen(&ListenOptions { client_seconds: 1, ..options() }).await;
    let (secure, _) = listen(&ListenOptions { client_seconds: 1, ..secured(&folder).0 }).await;
    let cases = [
        (plain.http_address, ""),
        (plain.http_address, "POST /tokenize HTTP/1.1\r\nHost: localhost"),
        (
            plain.http_address,
            "POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{",
        ),
        (plain.grpc_address, ""),
        (secure.http_address, ""),
    ];
    let closings = cases.map(async |(address, sent)| {
        let mut socket = TcpStream::connect(address).await.unwrap();
        socket.write_all(sent.as_bytes()).await.unwrap();
        let closed = timeout(Duration::from_mins(1), socket.read_to_end(&mut Vec::new())).await;
        assert!(closed.is_ok(), "still open after {sent:?}");
    });
    futures_util::future::join_all(closings).await;
}

#[tokio::test]
async fn a_client_that_only_waits_for_its_reply_is_not() {
    let engine = ScriptedEngine::stalling_after("a");
    let (server, client) = listen(&ListenOptions { client_seconds: 4, ..options() }).await;
    server.open(engine.service());
    let http = client.post("/v1/completions", &json!({"prompt": "a", "stream": true})).await;
    let first = engine.latest().await;
    let request = GenerateRequest { prompt_ids: vec![1], ..GenerateRequest::default() };
    let mut grpc = client.inference().generate_stream(request).await.unwrap().into_inner();

    sleep(Duration::from_secs(6)).await;
    for submission in [first, engine.latest().await] {
        submission.events.send(TokenEvent::Finished(FinishReason::Stop)).unwrap();
    }
    assert_eq!(frames(http).await.last().unwrap(), "[DONE]");
    assert_eq!(grpc.message().await.unwrap().unwrap().text, "a");
    assert_eq!(grpc.message().await.unwrap().unwrap().finish_reason, "stop");
}
