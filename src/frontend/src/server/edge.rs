//! The middleware in front of both HTTP and gRPC: TLS, CORS, authentication, and the headers
//! that report a tenant's limits.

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
use crate::service::{Allowance, Tenants};
use crate::telemetry::{Origin, REQUEST_ID_HEADER};

/// OpenAI's headers for the limit, what remains of it and when it is whole again.
const REQUEST_HEADERS: [&str; 3] =
    ["x-ratelimit-limit-requests", "x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"];
const TOKEN_HEADERS: [&str; 3] =
    ["x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"];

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
    let named = [REQUEST_ID_HEADER].into_iter().chain(REQUEST_HEADERS).chain(TOKEN_HEADERS);
    let exposed = named.map(HeaderName::from_static).chain([RETRY_AFTER, IGNORED_TOOLS_HEADER]);
    CorsLayer::new()
        .allow_origin(if is_any { AllowOrigin::any() } else { origins.to_vec().into() })
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(Vec::from_iter(exposed))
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
    let caller = tenants.identify(offered_keys(request.headers()));
    let tenant = caller.as_ref().map(|caller| caller.tenant.clone());
    if let Some(mut caller) = caller {
        caller.origin = Some(origin);
        request.extensions_mut().insert(caller);
    }
    let mut response = next.run(request).await;
    response.headers_mut().insert(REQUEST_ID_HEADER, request_id);
    if let Some(tenant) = tenant {
        report(response.headers_mut(), REQUEST_HEADERS, tenant.request_allowance());
        report(response.headers_mut(), TOKEN_HEADERS, tenant.token_allowance());
    }
    response
}

fn report(headers: &mut HeaderMap, names: [&'static str; 3], allowance: Option<Allowance>) {
    let Some(Allowance { limit, remaining, reset }) = allowance else { return };
    let reset = HeaderValue::try_from(format!("{}s", reset.as_secs_f64().ceil()));
    let values = [limit.into(), remaining.into(), reset.expect("a number is plain text")];
    headers.extend(names.map(HeaderName::from_static).into_iter().zip(values));
}

fn offered_keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(key.trim_ascii())
    });
    bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes))
}
