//! The middleware in front of both HTTP and gRPC: TLS, CORS and authentication.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, RETRY_AFTER};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::http::IGNORED_TOOLS_HEADER;
use crate::service::Tenants;
use crate::telemetry::{Origin, REQUEST_ID_HEADER};

pub fn tls(certificates: &Path, key: &Path) -> Result<ServerConfig> {
    let unreadable = |flag: &str, path: &Path| format!("cannot read {flag} {}", path.display());
    let chain = CertificateDer::pem_file_iter(certificates).and_then(Iterator::collect);
    let chain: Vec<_> = chain.with_context(|| unreadable("--tls-cert", certificates))?;
    ensure!(!chain.is_empty(), "--tls-cert {} holds no certificate in PEM", certificates.display());
    let key = PrivateKeyDer::from_pem_file(key).with_context(|| unreadable("--tls-key", key))?;
    ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .context("--tls-key does not go with --tls-cert")
}

pub fn cors(origins: &[HeaderValue]) -> CorsLayer {
    let is_any = origins.iter().any(|origin| origin == "*");
    CorsLayer::new()
        .allow_origin(if is_any { AllowOrigin::any() } else { origins.to_vec().into() })
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([
            RETRY_AFTER,
            IGNORED_TOOLS_HEADER,
            HeaderName::from_static(REQUEST_ID_HEADER),
        ])
}

/// Gives the request a `Caller` if it is authenticated. Each API refuses the rest in its own error
/// format.
pub async fn identify(
    State(tenants): State<Arc<Tenants>>,
    mut request: Request,
    next: Next,
) -> Response {
    let origin = Origin::of(request.headers());
    let request_id = HeaderValue::from_str(&origin.request_id).expect("an id is plain text");
    if let Some(mut caller) = tenants.identify(offered_keys(request.headers())) {
        caller.origin = Some(origin);
        request.extensions_mut().insert(caller);
    }
    let mut response = next.run(request).await;
    response.headers_mut().insert(REQUEST_ID_HEADER, request_id);
    response
}

fn offered_keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(key.trim_ascii())
    });
    bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes))
}
