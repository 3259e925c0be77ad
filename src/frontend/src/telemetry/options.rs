//! The flags for metrics and traces, and what they start.

use anyhow::Result;
use opentelemetry_sdk::trace::SdkTracerProvider;
use reqwest::Url;

use super::compat::Peer;
use super::{LogFormat, exporter, otel_settings, traces};

#[derive(Clone, clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Telemetry")]
pub struct TelemetryOptions {
    /// Report metrics under these servers' names too
    #[arg(long, value_enum, value_name = "SERVER", value_delimiter = ',')]
    metrics_compat: Vec<Peer>,

    /// The format of the log; `json` writes one object on each line
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = LogFormat::Text)]
    pub log_format: LogFormat,

    /// Send a span for each reply to this collector, as OTLP over HTTP [env: OTEL_EXPORTER_OTLP_ENDPOINT]
    #[arg(long, value_name = "URL", value_parser = otel_settings::web_url)]
    otlp_endpoint: Option<Url>,
}

/// Sends the last spans when dropped.
pub struct Telemetry(Option<SdkTracerProvider>);

impl TelemetryOptions {
    pub fn install(&self) -> Result<Telemetry> {
        exporter::install(&self.metrics_compat);
        let variable = |name: &str| std::env::var(name).ok();
        let endpoint = otel_settings::traces_endpoint(self.otlp_endpoint.as_ref(), variable)?;
        let export = |url| traces::export_to(&url, otel_settings::service_name(variable));
        endpoint.map(export).transpose().map(Telemetry)
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.0.as_ref().map(SdkTracerProvider::shutdown) {
            tracing::warn!("the last spans were not sent: {error}");
        }
    }
}
