//! The HTTP and gRPC servers, from binding to draining.

mod cross_site;
mod edge;
#[cfg(test)]
pub(crate) mod harness;
mod options;
mod port;
mod refusals;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use axum::middleware::from_fn_with_state;
use cross_site::{CrossSitePolicy, Refuse};
use futures_util::{Stream, StreamExt};
pub use options::ListenOptions;
use port::{Port, Protocol, bind};
use tokio::net::lookup_host;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::rustls::ServerConfig;
use tokio_util::sync::CancellationToken;

use crate::service::{ModelRegistry, Tenants};
use crate::{grpc, http};

/// How long connections get to deliver their last frames once every reply has ended.
const FLUSH_TIME: Duration = Duration::from_secs(2);

pub struct Server {
    pub http_address: SocketAddr,
    pub grpc_address: SocketAddr,
    pub models: Arc<ModelRegistry>,
    options: ListenOptions,
    listeners: JoinSet<()>,
    stop_listening: CancellationToken,
}

impl Server {
    /// Binds both ports and answers on them at once: "unavailable" until the registry is opened.
    pub async fn start(options: &ListenOptions, tenants: Arc<Tenants>) -> Result<Self> {
        let (tls, client_timeout) = (tls(options)?, Duration::from_secs(options.client_seconds));
        let http_port = bind(&options.host, options.port, "--port").await?;
        let grpc_port = bind(&options.host, options.grpc_port, "--grpc-port").await?;
        let mut server = Self {
            http_address: http_port.local_addr()?,
            grpc_address: grpc_port.local_addr()?,
            models: ModelRegistry::new(options.body_memory, client_timeout).into(),
            options: options.clone(),
            listeners: JoinSet::new(),
            stop_listening: CancellationToken::new(),
        };

        let is_loopback = [server.http_address, server.grpc_address].iter().all(is_loopback);
        let is_open = is_open_to_all(options, &tenants, is_loopback)?;

        let policy = Arc::new(CrossSitePolicy::new(options, is_loopback, tenants.need_keys()));
        let guard =
            |refuse: Refuse| from_fn_with_state((policy.clone(), refuse), cross_site::guard);
        let max_body = usize::try_from(options.max_body.as_u64())?;
        let responses = http::ResponseStore::start(
            usize::try_from(options.response_store_size.as_u64())?,
            Duration::from_secs(options.response_store_seconds),
        );
        let mut http =
            http::router(server.models.clone(), max_body, responses).layer(guard(http::refuse));
        if !options.cors_origin.is_empty() {
            http = http.layer(edge::cors(&options.cors_origin));
        }
        let grpc = grpc::router(server.models.clone(), max_body)?.layer(guard(grpc::refuse));
        for (listener, router, protocol) in
            [(http_port, http, Protocol::Http1), (grpc_port, grpc, Protocol::Http2)]
        {
            let router = router
                .layer(from_fn_with_state(Arc::default(), refusals::log))
                .layer(from_fn_with_state(tenants.clone(), edge::identify));
            let port = Port::new(router, protocol, tls.clone(), client_timeout);
            server.listeners.spawn(port.serve(listener, server.stop_listening.clone()));
        }
        tracing::info!("HTTP listening on {}", server.http_address);
        tracing::info!("gRPC listening on {}", server.grpc_address);
        if is_open {
            tracing::warn!(
                "NO KEY IS NEEDED on {}: anyone who can reach it can use the model. \
                 Set --api-key or --tenants",
                options.host
            );
        }
        Ok(server)
    }

    /// Fails where [`start`](Self::start) would, unless the cause is a port that is taken.
    pub async fn check(options: &ListenOptions, tenants: &Tenants) -> Result<()> {
        tls(options)?;
        let addresses = lookup_host((options.host.as_str(), options.port)).await;
        let mut addresses =
            addresses.with_context(|| format!("cannot find --host {}", options.host))?;
        is_open_to_all(options, tenants, addresses.all(|it| is_loopback(&it))).map(drop)
    }

    /// Serves until the first of `signals`, then refuses new work, lets open replies finish until
    /// the drain deadline or the second signal, and ends the rest with an error. Fails if the engine
    /// does, so that a supervisor starts a new one.
    pub async fn run_until(mut self, mut signals: impl Stream<Item = ()> + Unpin) -> Result<()> {
        tokio::select! {
            _ = signals.next() => {}
            failure = self.models.lasting_failure() => bail!(failure),
            Some(ended) = self.listeners.join_next() => {
                ended?;
                bail!("a listener stopped unexpectedly");
            }
        }
        // The ports stay open meanwhile, so that a balancer sees "unavailable", not a refusal.
        if self.models.check_loaded().is_ok() {
            let [notice, drain] = [self.options.lame_duck_seconds, self.options.drain_seconds]
                .map(Duration::from_secs);
            let time_left = notice.saturating_add(drain);
            tracing::info!("shutting down: open requests have {time_left:?} to finish");
            let deadline = async {
                tokio::select! {
                    () = sleep(time_left) => {}
                    Some(()) = signals.next() => tracing::info!("told again: ending open requests"),
                }
            };
            self.models.drain(notice, deadline).await;
        }
        self.stop_listening.cancel();
        if timeout(FLUSH_TIME, self.listeners.join_all()).await.is_err() {
            tracing::debug!("leaving connections that did not close");
        }
        Ok(())
    }
}

fn tls(options: &ListenOptions) -> Result<Option<ServerConfig>> {
    let files = options.tls_cert.as_deref().zip(options.tls_key.as_deref());
    files.map(|(certificates, key)| edge::tls(certificates, key)).transpose()
}

fn is_loopback(address: &SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// Fails if that was not asked for.
fn is_open_to_all(options: &ListenOptions, tenants: &Tenants, is_loopback: bool) -> Result<bool> {
    let is_open = !is_loopback && !tenants.need_keys();
    ensure!(
        !is_open || options.no_auth,
        "anyone who can reach --host {} could use the model: set --api-key or --tenants, \
         or allow it with --no-auth",
        options.host
    );
    Ok(is_open)
}
