//! Keeps web pages from using the daemon through the browser of someone who can reach it.
//!
//! Any page may send a POST, which carries the page's `Origin`. A page may also point its own name
//! at loopback (DNS rebinding), and then only `Host` gives it away.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::HeaderValue;
use axum::http::header::{HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::middleware::Next;
use axum::response::Response;

use super::ListenOptions;
use crate::request::Failure;
use crate::service::Caller;

pub struct CrossSitePolicy {
    origins: Vec<HeaderValue>,
    /// The allowed hosts, in lower case. If unset, any `Host` passes.
    hosts: Option<Vec<String>>,
    is_loopback: bool,
    needs_keys: bool,
}

pub type Refuse = fn(Request, Failure) -> Response;

pub async fn guard(
    State((policy, refuse)): State<(Arc<CrossSitePolicy>, Refuse)>,
    request: Request,
    next: Next,
) -> Response {
    match policy.check(&request) {
        Ok(()) => next.run(request).await,
        Err(failure) => refuse(request, failure),
    }
}

impl CrossSitePolicy {
    pub fn new(options: &ListenOptions, is_loopback: bool, needs_keys: bool) -> Self {
        let allowed = &options.allowed_host;
        // Beyond loopback, only the operator knows the daemon's names.
        let checks_hosts = (is_loopback || !allowed.is_empty()) && !allowed.contains(&"*".into());
        let hosts = checks_hosts.then(|| [&allowed[..], &[options.host.to_lowercase()]].concat());
        Self { origins: options.cors_origin.clone(), hosts, is_loopback, needs_keys }
    }

    fn check(&self, request: &Request) -> Result<(), Failure> {
        let headers = request.headers();
        let host = request.uri().authority().map(|it| it.as_str().as_bytes());
        let host = host.or(headers.get(HOST).map(HeaderValue::as_bytes));
        let has_key = self.needs_keys && request.extensions().get::<Caller>().is_some();
        if let Some(host) = host.filter(|host| !has_key && !self.allows_host(host)) {
            let host = String::from_utf8_lossy(host);
            let problem = format!("the Host {host:?} is not allowed: add it with --allowed-host");
            return Err(Failure::Forbidden(problem));
        }

        // Without CORS headers, a page cannot read what a GET returns.
        let Some(origin) = headers.get(ORIGIN).filter(|_| !request.method().is_safe()) else {
            return Ok(());
        };
        let page_host = origin.to_str().ok().and_then(|it| Some(it.split_once("://")?.1));
        // The browser's own `Sec-Fetch-Site` header holds even behind a proxy that rewrites `Host`.
        let is_own = headers.get("sec-fetch-site").is_some_and(|it| it == "same-origin")
            || page_host.zip(host).is_some_and(|(a, b)| a.as_bytes().eq_ignore_ascii_case(b));
        if is_own || self.origins.iter().any(|allowed| allowed == "*" || allowed == origin) {
            return Ok(());
        }
        let problem = format!("the Origin {origin:?} is not allowed: add it with --cors-origin");
        Err(Failure::Forbidden(problem))
    }

    fn allows_host(&self, host: &[u8]) -> bool {
        let Some(allowed) = &self.hosts else { return true };
        let Ok(authority) = Authority::try_from(host) else { return false };
        let name = host_name(&authority);
        let is_own = match name.parse::<IpAddr>() {
            Ok(ip) => !self.is_loopback || ip.to_canonical().is_loopback() || ip.is_unspecified(),
            Err(_) => name == "localhost" || name.ends_with(".localhost"),
        };
        is_own || allowed.contains(&name)
    }
}

/// Returns the host in lower case, with no port, brackets or final dot.
pub fn host_name(authority: &Authority) -> String {
    authority.host().trim_matches(['[', ']']).trim_end_matches('.').to_lowercase()
}
