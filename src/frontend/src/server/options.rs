//! The flags for the HTTP and gRPC ports.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use axum::http::HeaderValue;
use bytesize::ByteSize;

use super::cross_site::host_name;

const MAX_SECONDS: u64 = 1 << 24;

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct ListenOptions {
    /// Address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,

    /// HTTP port; 0 picks a free one
    #[arg(long, default_value_t = 8080)]
    pub port: u16,

    /// gRPC port; 0 picks a free one
    #[arg(long, value_name = "PORT", default_value_t = 50051)]
    pub grpc_port: u16,

    /// Serve both ports over TLS, with this chain of certificates in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,

    /// The private key for --tls-cert, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,

    /// Listen beyond loopback even with no key, so that anyone who reaches the ports is served
    #[arg(long)]
    pub no_auth: bool,

    /// Accept this name in the Host header, or any if it is *, beside loopback's; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = allowed_host)]
    pub allowed_host: Vec<String>,

    /// Let pages of this origin, or of any if it is *, call the server; may be repeated
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', value_parser = origin)]
    pub cors_origin: Vec<HeaderValue>,

    /// Largest request body or gRPC message
    #[arg(long, value_name = "SIZE", default_value = "64MiB")]
    pub max_body: ByteSize,

    /// Refuse more long bodies while those that are arriving or waiting take this much
    #[arg(long, value_name = "SIZE", default_value = "64MiB")]
    pub body_memory: ByteSize,

    /// How long a client may take over its headers, pause in its body, or leave a reply unread
    #[arg(long, value_name = "N", default_value_t = 120)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=MAX_SECONDS))]
    pub client_seconds: u64,

    /// Memory for the responses that /v1/responses stores; 0 stores none
    #[arg(long, value_name = "SIZE", default_value = "256MiB")]
    pub response_store_size: ByteSize,

    /// How long a stored response is kept
    #[arg(long, value_name = "N", default_value_t = 86_400)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=MAX_SECONDS))]
    pub response_store_seconds: u64,

    /// After a signal to stop, how long new requests are still served while health checks fail
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub lame_duck_seconds: u64,

    /// How long open requests may go on once a stopping server refuses new ones
    #[arg(long, value_name = "N", default_value_t = 30)]
    pub drain_seconds: u64,
}

/// Any port is dropped, because only the name tells sites apart.
fn allowed_host(text: &str) -> Result<String> {
    let name = text.parse().ok().map(|authority| host_name(&authority));
    let name = name.filter(|name| name == "*" || !(name.is_empty() || name.contains('*')));
    name.context("it must be * or like llm.example.com")
}

/// Browsers send no final slash.
fn origin(text: &str) -> Result<HeaderValue> {
    ensure!(text == "*" || text.contains("://"), "it must be * or like https://example.com");
    Ok(text.trim_end_matches('/').parse()?)
}
