use clap::Parser;
use reqwest::Method;
use tonic::transport::Endpoint;

use super::*;
use crate::grpc::proto::GetModelRequest;
use crate::grpc::proto::inference_client::InferenceClient;
use crate::server::harness::{Client, listen_for, status_and_json};
use crate::service::TenantOptions;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    listen: ListenOptions,
    #[command(flatten)]
    tenants: TenantOptions,
}

fn parse(flags: &str) -> Result<Flags, clap::Error> {
    Flags::try_parse_from(format!("serve --port 0 --grpc-port 0 {flags}").split_whitespace())
}

async fn serve_with(flags: &str) -> (Server, Client) {
    let Flags { listen, tenants } = parse(flags).unwrap();
    let (server, client) = listen_for(tenants, &listen).await;
    server.open(ScriptedEngine::saying("").service());
    (server, client)
}

/// Returns the flag that the refusal names, or nothing if the POST is served.
async fn refusal(flags: &str, headers: &[(&str, &str)]) -> Option<String> {
    let (_server, client) = serve_with(flags).await;
    let mut request = client.request(Method::POST, "/completion").body(r#"{"prompt": "a"}"#);
    for &(name, value) in headers {
        request = request.header(name, value);
    }
    let (status, json) = status_and_json(request.send().await.unwrap()).await;
    let message = json["error"]["message"].as_str();
    assert_eq!(status, if message.is_some() { 403 } else { 200 }, "{json}");
    message?.rsplit(' ').next().map(Into::into)
}

#[tokio::test]
async fn a_foreign_host_is_refused_unless_it_is_allowed_or_has_a_key() {
    for (flags, host, is_served) in [
        ("", "LocalHost:8080", true),
        ("", "chat.localhost", true),
        ("", "[::1]:8080", true),
        ("", "a.example:8080", false),
        ("", "localhost.a.example", false),
        ("", "127.0.0.1.a.example", false),
        ("", "192.0.2.1", false),
        ("", "not a host", false),
        ("--cors-origin *", "a.example", false),
        ("--allowed-host A.example:443 --allowed-host b", "a.example.:8080", true),
        ("--allowed-host a.example", "b.a.example", false),
        ("--allowed-host *", "a.example", true),
        ("--api-key k", "a.example", true),
        ("--api-key other", "a.example", false),
        ("--host 0.0.0.0 --no-auth", "a.example", true),
        ("--host 0.0.0.0 --no-auth --allowed-host b", "a.example", false),
        ("--host 0.0.0.0 --no-auth --allowed-host b", "192.0.2.1", true),
    ] {
        let flag = refusal(flags, &[("host", host), ("x-api-key", "k")]).await;
        assert_eq!(flag.as_deref(), (!is_served).then_some("--allowed-host"), "{flags}: {host}");
    }
}

#[tokio::test]
async fn a_post_from_a_foreign_origin_is_refused_unless_it_is_allowed() {
    for (flags, origin, site, is_served) in [
        ("", "http://localhost:8080", "", true),
        ("", "https://proxy.example", "same-origin", true),
        ("", "https://a.example", "cross-site", false),
        ("", "http://localhost:3000", "same-site", false),
        ("", "null", "", false),
        ("--api-key k", "https://a.example", "", false),
        ("--cors-origin https://b.example", "https://a.example", "", false),
        ("--cors-origin https://a.example", "https://a.example", "cross-site", true),
        ("--cors-origin *", "null", "", true),
    ] {
        let browser = [("host", "localhost:8080"), ("origin", origin), ("sec-fetch-site", site)];
        let flag = refusal(flags, &[&browser[..], &[("x-api-key", "k")]].concat()).await;
        assert_eq!(flag.as_deref(), (!is_served).then_some("--cors-origin"), "{flags}: {origin}");
    }
}

#[tokio::test]
async fn every_route_and_port_refuses_a_foreign_host_in_its_own_error_format() {
    let (server, client) = serve_with("").await;
    for path in ["/", "/metrics", "/pool", "/v1/models", "/v1/messages", "/nothing"] {
        let response = client.request(Method::GET, path).header("host", "a.example").send().await;
        let (status, json) = status_and_json(response.unwrap()).await;
        assert_eq!((status, &json["error"]["type"]), (403, &json!("permission_error")), "{path}");
        assert_eq!(json["type"] == "error", path == "/v1/messages");
    }
    let endpoint = Endpoint::new(format!("http://{}", server.grpc_address)).unwrap();
    let channel = endpoint.origin("http://a.example".parse().unwrap()).connect_lazy();
    let status =
        InferenceClient::new(channel).get_model(GetModelRequest::default()).await.unwrap_err();
    assert_eq!(status.code(), Code::PermissionDenied);
}

#[test]
fn an_allowed_host_that_could_never_match_is_an_error() {
    for name in ["https://a.example", "*.example", ":80", ""] {
        let error = parse(&format!("--allowed-host={name}")).err().expect(name).to_string();
        assert!(error.contains("like llm.example.com"), "{error}");
    }
}
