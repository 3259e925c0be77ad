//! The flags for metrics and traces, and what they start.

use anyhow::{Result, ensure};
use opentelemetry_sdk::trace::SdkTracerProvider;
use reqwest::Url;

use super::compat::Peer;
use super::{LogFormat, exporter, traces};

#[derive(clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Telemetry")]
pub struct TelemetryOptions {
    /// Report metrics under these servers' names too
    #[arg(long, value_enum, value_name = "SERVER", value_delimiter = ',')]
    metrics_compat: Vec<Peer>,

    /// `json` writes one object on each line
    #[arg(long, value_enum, default_value_t = LogFormat::Text)]
    pub log_format: LogFormat,

    /// Send a span for each reply to this collector, as OTLP over HTTP
    #[arg(long, value_name = "URL", env = "OTEL_EXPORTER_OTLP_ENDPOINT", hide_env_values = true)]
    #[arg(value_parser = web_url)]
    otlp_endpoint: Option<Url>,
}

/// Sends the last spans when dropped.
pub struct Telemetry(Option<SdkTracerProvider>);

impl TelemetryOptions {
    pub fn install(&self, model_name: &str) -> Result<Telemetry> {
        exporter::install(&self.metrics_compat, model_name);
        self.otlp_endpoint.as_ref().map(traces::export_to).transpose().map(Telemetry)
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.0.as_ref().map(SdkTracerProvider::shutdown) {
            tracing::warn!("the last spans were not sent: {error}");
        }
    }
}

fn web_url(text: &str) -> Result<Url> {
    let url = Url::parse(text)?;
    ensure!(["http", "https"].contains(&url.scheme()), "it must start with http:// or https://");
    Ok(url)
}
