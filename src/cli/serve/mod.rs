//! `slabserve serve`.

pub mod config;
mod model_table;
mod models;
mod report;
mod table;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use clap::builder::{PathBufValueParser, TypedValueParser};
use futures_util::{Stream, StreamExt, stream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::flags::Flag;
use super::model::ModelOptions;
use crate::startup::Machine;
use config::{Config, ModelConfig};
use models::Models;
use slabserve_frontend::server::{ListenOptions, Server};
use slabserve_frontend::service::{ModelRegistry, TenantOptions, Tenants, UsageLog};
use slabserve_frontend::telemetry::{self, LogFormat, TelemetryOptions};
use slabserve_frontend::toml_file::TomlFile;

/// The signal for a file that passes `ulimit -f`, on Linux and macOS.
const SIGXFSZ: i32 = 25;

#[derive(Clone, clap::Args)]
pub struct Options {
    /// Read the server's settings, models and tenants from this TOML file, and again on SIGHUP.
    /// Flags override it
    #[arg(long, value_name = "FILE")]
    #[arg(value_parser = PathBufValueParser::new().try_map(|it: PathBuf| TomlFile::read(&it).map_err(|it| format!("{it:#}"))))]
    config: Option<TomlFile>,

    /// Check the settings, say how memory would be divided, and serve nothing
    #[arg(long)]
    check_config: bool,

    /// Keep usage in this folder, so that it and the daily budgets outlast the process
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// The model's name in replies, in place of MODEL. Commas separate more names for requests
    #[arg(short, long, visible_alias = "served-model-name", value_name = "NAME")]
    alias: Option<String>,

    /// Print what `estimate` would for these flags, and serve nothing
    #[arg(long)]
    estimate_memory: bool,

    #[command(flatten, next_help_heading = "Network")]
    listen: ListenOptions,

    #[command(flatten)]
    tenants: TenantOptions,

    #[command(flatten)]
    model: ModelOptions,

    #[command(flatten)]
    telemetry: TelemetryOptions,

    /// The flags that were set, as opposed to defaults.
    #[arg(skip)]
    pub given: Vec<Flag>,
}

impl Options {
    /// The log starts first, so that it can report a mistake in the config file.
    pub fn log_format(&self) -> LogFormat {
        let config = self.config.as_ref().and_then(|_| Config::read(self).ok());
        config.as_ref().map_or(self, |config| &config.options).telemetry.log_format
    }
}

pub async fn run(command_line: Options) -> Result<()> {
    let config = Config::read(&command_line)?;
    let options = &config.options;
    if options.estimate_memory && !config.has_model_tables() {
        return options.model.clone().print_estimate(Machine::This).await;
    }
    if options.check_config || options.estimate_memory {
        return check(&config).await;
    }
    config.models.iter().try_for_each(ModelConfig::check_name)?;
    let mut stop_signals =
        stream::select(arrivals(SignalKind::terminate())?, arrivals(SignalKind::interrupt())?);
    // Each stream is a connection, and many systems allow only 1,024 open files by default.
    _ = rlimit::increase_nofile_limit(u64::MAX);

    let _telemetry = options.telemetry.install()?;
    config.models.iter().for_each(|model| telemetry::register_model(&model.settings.label()));
    if options.state_dir.is_some() || options.model.engine.tiers.cache_dir.is_some() {
        // Once it has a handler, the write fails as on a full disk, and the process goes on.
        drop(signal(SignalKind::from_raw(SIGXFSZ))?);
    }
    let usage = usage_log(options.state_dir.as_deref())?;
    let tenants = Arc::new(Tenants::load(&options.tenants, usage.clone())?);
    let (reloaded, wanted) = watch::channel(Vec::new());
    let hangups = arrivals(SignalKind::hangup())?;
    tokio::spawn(reread_on(hangups, command_line, config.clone(), tenants.clone(), reloaded));
    let server = Server::start(&options.listen, tenants).await?;
    let mut models = Models::new(&options.model.engine).await?;
    tokio::select! {
        opened = models.open(&config.models, &server.models) => opened?,
        _ = stop_signals.next() => return Ok(()),
    };
    tracing::info!("serving {}", names(&server.models));
    let thread = models.thread();
    let reloads = tokio::spawn(reload_models(models, wanted, server.models.clone()));
    let ended = server.run_until(stop_signals).await;
    reloads.abort();
    if let Err(error) = usage.flush() {
        tracing::error!("the usage that could not be written is lost: {error}");
    }
    ended?;
    Ok(thread.stop().await?)
}

fn usage_log(dir: Option<&Path>) -> Result<Arc<UsageLog>> {
    let Some(dir) = dir else {
        tracing::info!(
            "without --state-dir, usage and daily budgets last only as long as this process"
        );
        return Ok(Arc::default());
    };
    UsageLog::open(dir)
}

async fn check(config: &Config) -> Result<()> {
    let Options { listen, tenants, model, .. } = &config.options;
    Server::check(listen, &Tenants::load(tenants, Arc::default())?).await?;
    let plan = Models::new(&model.engine).await?.check(&config.models).await?;
    Ok(write!(io::stdout(), "{}", report::memory(&plan)?)?)
}

/// Tenants change at once, however long the models take, because a key may have to be revoked.
async fn reread_on(
    mut signals: impl Stream<Item = ()> + Unpin,
    command_line: Options,
    at_start: Config,
    tenants: Arc<Tenants>,
    models: watch::Sender<Vec<ModelConfig>>,
) {
    while signals.next().await.is_some() {
        let config = match at_start.read_again(&command_line) {
            Ok(config) => config,
            Err(error) => {
                tracing::error!("keeping the old config: {error:#}");
                continue;
            }
        };
        if let Err(error) = tenants.reload(&config.options.tenants) {
            tracing::error!("keeping the old tenants and models: {error:#}");
            continue;
        }
        tracing::info!("reloaded the tenants");
        models.send_replace(config.models);
    }
}

/// Of the configs that are read during a reload, only the last is applied after it.
async fn reload_models(
    mut models: Models,
    mut wanted: watch::Receiver<Vec<ModelConfig>>,
    registry: Arc<ModelRegistry>,
) {
    while wanted.changed().await.is_ok() {
        let configs = wanted.borrow_and_update().clone();
        for error in models.reload(&configs, &registry).await {
            tracing::error!("not changed by the reload: {error:#}");
        }
        tracing::info!("reloaded the models: {}", names(&registry));
    }
}

fn names(registry: &ModelRegistry) -> String {
    Vec::from_iter(registry.specs().iter().flatten().map(|spec| spec.name.as_str())).join(", ")
}

fn arrivals(kind: SignalKind) -> Result<impl Stream<Item = ()>> {
    let mut listener = signal(kind)?;
    Ok(stream::poll_fn(move |context| listener.poll_recv(context)))
}
