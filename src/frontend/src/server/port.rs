//! One port's connections: accepting them, TLS, and client timeouts.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::{ConnectInfo, Request};
use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream, lookup_host};
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_util::sync::CancellationToken;
use tower_http::timeout::RequestBodyTimeoutLayer;

/// Load generators open their connections all at once.
const BACKLOG: u32 = 4096;

/// Room for a full default queue and all that run. A gRPC client holds further calls back.
const MAX_STREAMS: u32 = 2048;

/// What each HTTP/2 stream buffers for a client that does not read.
const STREAM_BUFFER_BYTES: usize = 32 << 10;

/// Accepting fails while the process has no file descriptor to spare.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Http1,
    Http2,
}

pub struct Port {
    router: Router,
    protocol: Protocol,
    tls: Option<TlsAcceptor>,
    timeout: Duration,
}

pub async fn bind(host: &str, port: u16, flag: &str) -> Result<TcpListener> {
    let listen = async {
        let mut bound = Err(std::io::ErrorKind::AddrNotAvailable.into());
        for address in lookup_host((host, port)).await? {
            bound = bound.or_else(|_| {
                let socket =
                    if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
                socket.set_reuseaddr(true)?;
                socket.bind(address)?;
                socket.listen(BACKLOG)
            });
        }
        bound
    };
    listen.await.with_context(|| format!("cannot listen on {host}:{port} (see --host and {flag})"))
}

impl Port {
    pub fn new(
        router: Router,
        protocol: Protocol,
        tls: Option<ServerConfig>,
        timeout: Duration,
    ) -> Self {
        let tls = tls.map(|mut config| {
            let name = if protocol == Protocol::Http1 { "http/1.1" } else { "h2" };
            config.alpn_protocols = vec![name.into()];
            Arc::new(config).into()
        });
        Self { router: router.layer(RequestBodyTimeoutLayer::new(timeout)), protocol, tls, timeout }
    }

    /// After `stop`, resolves once every connection has closed.
    pub async fn serve(self, listener: TcpListener, stop: CancellationToken) {
        let (port, connections) = (Arc::new(self), GracefulShutdown::new());
        while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((socket, peer)) => {
                    _ = tokio::spawn(port.clone().greet(socket, peer, connections.watcher()))
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
        drop(listener);
        connections.shutdown().await;
    }

    async fn greet(self: Arc<Self>, socket: TcpStream, peer: SocketAddr, watcher: Watcher) {
        // Without TCP_NODELAY a token may wait for the acknowledgement of the one before.
        _ = socket.set_nodelay(true);
        let mut socket = TimeoutStream::new(socket);
        socket.set_write_timeout(Some(self.timeout));
        // An HTTP/1 client is silent while it waits, but an HTTP/2 client answers pings.
        socket.set_read_timeout((self.protocol == Protocol::Http2).then_some(self.timeout));
        let socket = Box::pin(socket);
        let Some(tls) = &self.tls else { return self.converse(socket, peer, watcher).await };
        match timeout(self.timeout, tls.accept(socket))
            .await
            .unwrap_or_else(|late| Err(late.into()))
        {
            Ok(secured) => self.converse(secured, peer, watcher).await,
            Err(error) => tracing::debug!("a TLS handshake failed: {error}"),
        }
    }

    async fn converse(
        &self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        peer: SocketAddr,
        watcher: Watcher,
    ) {
        let mut builder = match self.protocol {
            Protocol::Http1 => Builder::new(TokioExecutor::new()).http1_only(),
            Protocol::Http2 => Builder::new(TokioExecutor::new()).http2_only(),
        };
        builder.http1().timer(TokioTimer::new()).header_read_timeout(self.timeout);
        (builder.http2().timer(TokioTimer::new()).max_concurrent_streams(MAX_STREAMS))
            .max_send_buf_size(STREAM_BUFFER_BYTES)
            .keep_alive_interval(self.timeout / 2)
            .keep_alive_timeout(self.timeout);
        let router = TowerToHyperService::new(self.router.clone());
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(ConnectInfo(peer));
            router.call(request)
        });
        if let Err(error) = watcher.watch(builder.serve_connection(TokioIo::new(io), service)).await
        {
            tracing::debug!("a connection broke off: {error}");
        }
    }
}
