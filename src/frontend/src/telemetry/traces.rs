//! Request ids, and spans for an OpenTelemetry collector.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use axum::http::HeaderMap;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::{Context, global};
use opentelemetry_http::HeaderExtractor;
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use reqwest::Url;

pub const REQUEST_ID_HEADER: &str = "x-request-id";
const MAX_REQUEST_ID_BYTES: usize = 128;

/// The ids that tie a call to the client's own logs and traces.
#[derive(Clone)]
pub struct Origin {
    /// The id is safe to put in a header and in a log line.
    pub request_id: Arc<str>,
    pub(super) parent: Context,
}

impl Origin {
    pub fn of(headers: &HeaderMap) -> Self {
        let is_plain = |id: &&str| {
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:/+=".contains(&byte);
            (1..=MAX_REQUEST_ID_BYTES).contains(&id.len()) && id.bytes().all(is_plain)
        };
        let given = headers.get(REQUEST_ID_HEADER).and_then(|it| it.to_str().ok()).filter(is_plain);
        let invented = || format!("{:032x}", rand::random::<u128>()).into();
        Self {
            request_id: given.map_or_else(invented, Arc::from),
            parent: TraceContextPropagator::new().extract(&HeaderExtractor(headers)),
        }
    }
}

/// Until this is called, spans go nowhere. They are sent in batches, from a thread of their own.
pub(super) fn export_to(endpoint: &Url, name: String) -> Result<SdkTracerProvider> {
    let exporter = SpanExporter::builder().with_http().with_endpoint(endpoint.as_str());
    let provider = SdkTracerProvider::builder()
        .with_batch_exporter(exporter.build().context("cannot set up the export of traces")?)
        .with_resource(Resource::builder().with_service_name(name).build())
        .build();
    global::set_tracer_provider(provider.clone());
    Ok(provider)
}
