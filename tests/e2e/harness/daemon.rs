//! `slabserve serve` on free loopback ports, with a client for each.

use std::path::Path;
use std::process::Command;

use futures_util::future::join_all;
use reqwest::{RequestBuilder, Response};
use serde_json::Value;
use slabserve_frontend::grpc::proto::inference_client::InferenceClient;
use slabserve_frontend::grpc::proto::{GenerateRequest, GenerateResponse};
use tonic::transport::{Channel, Endpoint};
use tonic::{Status, Streaming};

use super::metrics::Metrics;
use super::{Process, Reply, TIMEOUT, eventually, slabserve};

/// With these flags, a reply that has no limit of its own outlasts any test.
pub const ROOM_FOR_ENDLESS: &str = "--ctx-size 2000000 --kv-tokens 2000000";

pub struct Daemon {
    pub process: Process,
    pub url: String,
    pub channel: Channel,
    http: reqwest::Client,
}

impl Daemon {
    /// Resolves once it is ready.
    pub async fn serve(model: impl AsRef<Path>, flags: &str) -> Self {
        Self::launch(Self::command(flags).arg(model.as_ref())).await.ready().await
    }

    /// Tests run side by side, so each gets one thread unless its flags say otherwise.
    pub fn command(flags: &str) -> Command {
        slabserve(&format!("serve --port 0 --grpc-port 0 --device cpu --threads 1 {flags}"))
    }

    /// Resolves once it listens, which is before the model is loaded.
    pub async fn launch(command: &mut Command) -> Self {
        Self::connect(Process::spawn(command)).await
    }

    pub async fn connect(process: Process) -> Self {
        let url_of = async |port: &str| {
            let address = process.logged(&format!("{port} listening on ")).await;
            format!("http://{}", address.trim_end_matches("\"}"))
        };
        let (url, grpc_url) = (url_of("HTTP").await, url_of("gRPC").await);
        let channel = Endpoint::new(grpc_url).unwrap().timeout(TIMEOUT).connect_lazy();
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(TIMEOUT);
        Self { process, url, channel, http: http.build().unwrap() }
    }

    pub async fn ready(self) -> Self {
        self.process.logged("serving ").await;
        self.await_health(200).await;
        self
    }

    pub async fn await_health(&self, wanted: u16) {
        eventually(async || match self.get("/health").await.status() {
            status if status == wanted => Ok(()),
            status => Err(format!("health is {status}")),
        })
        .await
    }

    pub fn grpc(&self) -> InferenceClient<Channel> {
        InferenceClient::new(self.channel.clone())
    }

    /// Clears the timings, so that two replies can be compared whole.
    pub async fn try_generate(&self, request: &GenerateRequest) -> Result<Reply, Status> {
        Ok(Reply { timings: None, ..self.grpc().generate(request.clone()).await?.into_inner() })
    }

    pub async fn generate(&self, request: &GenerateRequest) -> Reply {
        self.try_generate(request).await.unwrap()
    }

    pub async fn one_by_one(&self, requests: &[GenerateRequest]) -> Vec<Reply> {
        let mut replies = Vec::new();
        for request in requests {
            replies.push(self.generate(request).await);
        }
        replies
    }

    pub async fn all_at_once(&self, requests: &[GenerateRequest]) -> Vec<Reply> {
        join_all(requests.iter().map(|request| self.generate(request))).await
    }

    /// Resolves once the engine has accepted the request.
    pub async fn stream(&self, request: &GenerateRequest) -> Streaming<GenerateResponse> {
        self.grpc().generate_stream(request.clone()).await.unwrap().into_inner()
    }

    pub async fn get(&self, path: &str) -> Response {
        self.getting(path).send().await.unwrap()
    }

    pub fn getting(&self, path: &str) -> RequestBuilder {
        self.http.get(format!("{}{path}", self.url))
    }

    pub fn posting(&self, path: &str) -> RequestBuilder {
        self.http.post(format!("{}{path}", self.url))
    }

    pub async fn post(&self, path: &str, body: &Value) -> Response {
        self.posting(path).json(body).send().await.unwrap()
    }

    /// The body of a reply that must succeed.
    pub async fn post_ok(&self, path: &str, body: &Value) -> Value {
        let response = self.post(path, body).await;
        assert_eq!(response.status(), 200, "{body}: {:?}", response.text().await);
        response.json().await.unwrap()
    }

    pub async fn metrics(&self) -> Metrics {
        Metrics::parse(&self.get("/metrics").await.text().await.unwrap())
    }

    pub async fn await_metrics(&self, mut condition: impl FnMut(&Metrics) -> bool) -> Metrics {
        eventually(async || match self.metrics().await {
            metrics if condition(&metrics) => Ok(metrics),
            metrics => Err(format!("{metrics:#?}")),
        })
        .await
    }
}

/// The data of every server-sent event, with `[DONE]` as a JSON string.
pub async fn events(response: Response) -> Vec<Value> {
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    let text = response.text().await.unwrap();
    let data = text.split("\n\n").filter_map(|event| Some(event.split_once("data: ")?.1));
    data.map(|data| serde_json::from_str(data).unwrap_or_else(|_| data.into())).collect()
}
