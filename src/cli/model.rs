//! The flags and the loading that `serve` and `generate` share.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::engine::{self, EngineHandle, EngineOptions};
use crate::hub::{self, DEFAULT_MODEL, HubOptions};
use crate::request::{Sampling, SamplingOptions};
use crate::service::{Service, Settings};
use crate::text::ModelText;

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Source {
    #[arg(value_name = "MODEL", help = format!("A hub id or a folder [default: {DEFAULT_MODEL}]"))]
    named: Option<String>,

    /// The same as MODEL
    #[arg(short, long, conflicts_with = "named")]
    model: Option<String>,

    #[command(flatten)]
    hub: HubOptions,
}

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct ModelOptions {
    #[command(flatten)]
    source: Source,

    /// Longest reply, in tokens; -1 is no limit
    #[arg(short, long, visible_alias = "max-tokens", value_name = "N", default_value_t = -1)]
    #[arg(allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    n_predict: i64,

    #[command(flatten, next_help_heading = "Sampling")]
    sampling: SamplingOptions,

    #[command(flatten)]
    engine: EngineOptions,
}

impl Source {
    fn name(&self) -> &str {
        self.named.as_deref().or(self.model.as_deref()).unwrap_or(DEFAULT_MODEL)
    }

    pub async fn locate(&self) -> Result<PathBuf> {
        hub::locate(self.name(), &self.hub).await
    }
}

impl ModelOptions {
    pub async fn load(self) -> Result<(Service, Arc<EngineHandle>)> {
        // A mistake in a flag should not cost a download.
        Sampling::resolve(&self.sampling).context("bad sampling flag")?;
        let dir = self.source.locate().await?;
        let text_dir = dir.clone();
        let text = async { tokio::task::spawn_blocking(move || ModelText::load(&text_dir)).await? };
        let (engine, text) = tokio::try_join!(engine::start(dir, self.engine), text)?;
        let engine = Arc::new(engine);
        let settings = Settings {
            model_name: self.source.name().to_owned(),
            sampling: self.sampling,
            max_tokens: self.n_predict.try_into().ok(),
        };
        Ok((Service::new(text, engine.clone(), settings)?, engine))
    }
}
