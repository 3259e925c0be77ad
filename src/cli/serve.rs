//! `slabserve serve`.

use anyhow::Result;
use futures_util::{Stream, StreamExt, stream};
use tokio::signal::unix::{SignalKind, signal};

use super::model::ModelOptions;
use crate::server::{ListenOptions, Server};
use crate::telemetry;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    listen: ListenOptions,

    /// The model's name in replies, in place of MODEL; the first, if commas separate several
    #[arg(short, long, value_name = "NAME")]
    alias: Option<String>,

    #[command(flatten)]
    model: ModelOptions,
}

pub async fn run(options: Options) -> Result<()> {
    let mut stop_signals =
        stream::select(arrivals(SignalKind::terminate())?, arrivals(SignalKind::interrupt())?);

    let alias = options.alias.iter().flat_map(|all| all.split(',')).map(str::trim).next();
    telemetry::install();
    let server = Server::start(&options.listen).await?;
    let (service, engine) = tokio::select! {
        loaded = options.model.load(alias) => loaded?,
        _ = stop_signals.next() => return Ok(()),
    };
    tracing::info!("serving {}", service.model_name());
    server.open(service);
    server.run_until(stop_signals).await?;
    Ok(engine.stop().await?)
}

fn arrivals(kind: SignalKind) -> Result<impl Stream<Item = ()>> {
    let mut listener = signal(kind)?;
    Ok(stream::poll_fn(move |context| listener.poll_recv(context)))
}
