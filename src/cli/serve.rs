//! `slabserve serve`.

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use super::model::ModelOptions;
use crate::server::{ListenOptions, Server};
use crate::telemetry;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    listen: ListenOptions,

    #[command(flatten)]
    model: ModelOptions,
}

pub async fn run(options: Options) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut told_to_stop = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };

    telemetry::install();
    let server = Server::start(&options.listen).await?;
    let (service, engine) = tokio::select! {
        loaded = options.model.load() => loaded?,
        () = told_to_stop() => return Ok(()),
    };
    tracing::info!("serving {}", service.model_name());
    server.open(service);
    server.run_until(told_to_stop()).await?;
    Ok(engine.stop().await?)
}
