//! `slabserve serve`.

use std::sync::Arc;

use anyhow::Result;
use futures_util::{Stream, StreamExt, stream};
use tokio::signal::unix::{SignalKind, signal};

use super::model::ModelOptions;
use slabserve_frontend::server::{ListenOptions, Server};
use slabserve_frontend::service::{TenantOptions, Tenants};
use slabserve_frontend::telemetry::TelemetryOptions;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    listen: ListenOptions,

    /// The model's name in replies, in place of MODEL. Commas separate more names for requests
    #[arg(short, long, value_name = "NAME")]
    alias: Option<String>,

    /// Print what `estimate` would for these flags, and serve nothing
    #[arg(long)]
    estimate_memory: bool,

    #[command(flatten)]
    model: ModelOptions,

    #[command(flatten)]
    tenants: TenantOptions,

    #[command(flatten)]
    pub telemetry: TelemetryOptions,
}

pub async fn run(options: Options) -> Result<()> {
    if options.estimate_memory {
        return options.model.print_estimate(None).await;
    }
    let mut stop_signals =
        stream::select(arrivals(SignalKind::terminate())?, arrivals(SignalKind::interrupt())?);
    // Each stream is a connection, and many systems allow only 1,024 open files by default.
    _ = rlimit::increase_nofile_limit(u64::MAX);

    let aliases = options.alias.iter().flat_map(|all| all.split(',')).map(str::trim);
    let aliases: Vec<_> = aliases.filter(|it| !it.is_empty()).map(String::from).collect();
    let name = aliases.first().map_or(options.model.name(), String::as_str);
    let _telemetry = options.telemetry.install(name)?;
    let tenants = Arc::new(Tenants::load(options.tenants)?);
    tokio::spawn(reload_on(arrivals(SignalKind::hangup())?, tenants.clone()));
    let server = Server::start(&options.listen, tenants).await?;
    let (service, engine) = tokio::select! {
        loaded = options.model.load_for_clients(aliases) => loaded?,
        _ = stop_signals.next() => return Ok(()),
    };
    tracing::info!("serving {}", service.model_name());
    server.open(service);
    server.run_until(stop_signals).await?;
    Ok(engine.stop().await?)
}

async fn reload_on(mut signals: impl Stream<Item = ()> + Unpin, tenants: Arc<Tenants>) {
    while signals.next().await.is_some() {
        match tenants.reload() {
            Ok(()) => tracing::info!("reloaded the tenants"),
            Err(error) => tracing::error!("keeping the old tenants: {error:#}"),
        }
    }
}

fn arrivals(kind: SignalKind) -> Result<impl Stream<Item = ()>> {
    let mut listener = signal(kind)?;
    Ok(stream::poll_fn(move |context| listener.poll_recv(context)))
}
