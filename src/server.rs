//! The two ports, from binding to draining.

#[cfg(test)]
pub(crate) mod harness;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::serve::ListenerExt;
use bytesize::ByteSize;
use futures_util::{Stream, StreamExt};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::transport::server::TcpIncoming;

use crate::service::{Gate, Service};
use crate::{grpc, http};

/// How long connections get to deliver their last frames once every reply has ended.
const FLUSH_TIME: Duration = Duration::from_secs(2);

pub struct Server {
    pub http_address: SocketAddr,
    pub grpc_address: SocketAddr,
    gate: Gate,
    drain_time: Duration,
    listeners: JoinSet<Result<()>>,
    stop_listening: CancellationToken,
}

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

    /// Largest request body or gRPC message
    #[arg(long, value_name = "SIZE", default_value = "64MiB")]
    pub max_body: ByteSize,

    /// How long open requests may go on after a signal to stop
    #[arg(long, value_name = "N", default_value_t = 30)]
    pub drain_seconds: u64,
}

impl Server {
    /// Binds both ports and answers on them at once: "unavailable" until [`open`](Self::open).
    pub async fn start(options: &ListenOptions) -> Result<Self> {
        let http_port = bind(&options.host, options.port, "--port").await?;
        let grpc_port = bind(&options.host, options.grpc_port, "--grpc-port").await?;
        let mut server = Self {
            http_address: http_port.local_addr()?,
            grpc_address: grpc_port.local_addr()?,
            gate: Gate::default(),
            drain_time: Duration::from_secs(options.drain_seconds),
            listeners: JoinSet::new(),
            stop_listening: CancellationToken::new(),
        };
        let max_body = usize::try_from(options.max_body.as_u64())?;
        server.serve_http(http_port, max_body);
        server.serve_grpc(grpc_port, max_body)?;
        tracing::info!("HTTP listening on {}", server.http_address);
        tracing::info!("gRPC listening on {}", server.grpc_address);
        Ok(server)
    }

    /// Starts taking requests. Call it once.
    pub fn open(&self, service: Service) {
        self.gate.open(service);
    }

    /// Serves until the first of `signals`, then refuses new work, lets open replies finish until
    /// the drain deadline or the second signal, and ends the rest with an error.
    pub async fn run_until(mut self, mut signals: impl Stream<Item = ()> + Unpin) -> Result<()> {
        tokio::select! {
            _ = signals.next() => {}
            Some(ended) = self.listeners.join_next() => {
                ended??;
                bail!("a listener stopped unexpectedly");
            }
        }
        // The ports stay open meanwhile, so that a balancer sees "unavailable", not a refusal.
        if let Ok(service) = self.gate.service() {
            tracing::info!("shutting down: open requests have {:?} to finish", self.drain_time);
            let deadline = async {
                tokio::select! {
                    () = sleep(self.drain_time) => {}
                    Some(()) = signals.next() => tracing::info!("told again: ending open requests"),
                }
            };
            service.drain(deadline).await;
        }
        self.stop_listening.cancel();
        if timeout(FLUSH_TIME, self.listeners.join_all()).await.is_err() {
            tracing::debug!("leaving connections that did not close");
        }
        Ok(())
    }

    fn serve_http(&mut self, port: TcpListener, max_body: usize) {
        // Without TCP_NODELAY a token may wait for the acknowledgement of the one before.
        let port = port.tap_io(|connection| _ = connection.set_nodelay(true));
        let serving = axum::serve(port, http::router(self.gate.clone(), max_body))
            .with_graceful_shutdown(self.stop_listening.clone().cancelled_owned());
        self.listeners.spawn(async { serving.await.context("the HTTP listener failed") });
    }

    fn serve_grpc(&mut self, port: TcpListener, max_body: usize) -> Result<()> {
        let serving = tonic::transport::Server::builder()
            .layer(grpc::note_deadlines())
            .add_routes(grpc::routes(self.gate.clone(), max_body)?)
            .serve_with_incoming_shutdown(
                TcpIncoming::from(port).with_nodelay(Some(true)),
                self.stop_listening.clone().cancelled_owned(),
            );
        self.listeners.spawn(async { serving.await.context("the gRPC listener failed") });
        Ok(())
    }
}

async fn bind(host: &str, port: u16, flag: &str) -> Result<TcpListener> {
    let bound = TcpListener::bind((host, port)).await;
    bound.with_context(|| format!("cannot listen on {host}:{port} (see --host and {flag})"))
}
