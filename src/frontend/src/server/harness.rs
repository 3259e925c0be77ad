//! A real server on loopback ports, with clients for both, for the APIs' tests.

use std::sync::Arc;

use bytesize::ByteSize;
use reqwest::{Method, RequestBuilder, Response};
use serde_json::Value;
use tonic::transport::{Channel, Endpoint};

use super::{ListenOptions, Server};
use crate::grpc::proto::inference_client::InferenceClient;
use crate::service::scripted::ScriptedEngine;
use crate::service::{ModelSpec, Service, TenantOptions, Tenants};

pub const MAX_BODY: usize = 3 << 20;

pub fn options() -> ListenOptions {
    ListenOptions {
        host: "127.0.0.1".into(),
        port: 0,
        grpc_port: 0,
        tls_cert: None,
        tls_key: None,
        no_auth: false,
        allowed_host: Vec::new(),
        cors_origin: Vec::new(),
        max_body: ByteSize::b(MAX_BODY as u64),
        body_memory: ByteSize::mib(256),
        client_seconds: 600,
        response_store_size: ByteSize::mib(16),
        response_store_seconds: 3600,
        lame_duck_seconds: 0,
        drain_seconds: 600,
    }
}

pub fn tenants(options: TenantOptions) -> Arc<Tenants> {
    Tenants::load(&options, Arc::default()).unwrap().into()
}

impl Server {
    /// Starts taking requests, for a model as a lone MODEL argument gives it.
    pub fn open(&self, service: Service) {
        let answers_to_any_name = service.adapter_names().is_empty();
        self.open_as(ModelSpec { answers_to_any_name, ..service.spec() }, service);
    }

    pub fn open_as(&self, spec: ModelSpec, service: Service) {
        self.models.insert(spec, service);
        self.models.open_as_it_is();
    }
}

pub async fn serve(engine: &Arc<ScriptedEngine>) -> (Server, Client) {
    let (server, client) = listen(&options()).await;
    server.open(engine.service());
    (server, client)
}

/// A server that is still loading.
pub async fn listen(options: &ListenOptions) -> (Server, Client) {
    listen_for(TenantOptions::default(), options).await
}

pub async fn listen_for(callers: TenantOptions, options: &ListenOptions) -> (Server, Client) {
    let server = Server::start(options, tenants(callers)).await.unwrap();
    let client = Client {
        http: reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap(),
        root: format!("http://{}", server.http_address),
        channel: Endpoint::new(format!("http://{}", server.grpc_address)).unwrap().connect_lazy(),
    };
    (server, client)
}

pub struct Client {
    http: reqwest::Client,
    root: String,
    pub channel: Channel,
}

impl Client {
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.root))
    }

    pub async fn get(&self, path: &str) -> Response {
        self.request(Method::GET, path).send().await.unwrap()
    }

    pub async fn post(&self, path: &str, body: &Value) -> Response {
        self.request(Method::POST, path).json(body).send().await.unwrap()
    }

    pub fn inference(&self) -> InferenceClient<Channel> {
        InferenceClient::new(self.channel.clone())
    }
}

pub async fn status_and_json(response: Response) -> (u16, Value) {
    (response.status().as_u16(), response.json().await.unwrap())
}

/// The data of every server-sent event, with `[DONE]` as a JSON string.
pub async fn frames(response: Response) -> Vec<Value> {
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    let text = response.text().await.unwrap();
    text.split_terminator("\n\n").map(frame).collect()
}

/// An event has a name just when its data has a type, and the two agree.
fn frame(text: &str) -> Value {
    let (head, data) = text.split_once("data: ").unwrap();
    let data: Value = serde_json::from_str(data).unwrap_or_else(|_| data.into());
    assert_eq!(head.strip_prefix("event: ").map(str::trim_end), data["type"].as_str());
    data
}
