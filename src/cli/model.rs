//! The flags and the loading that `serve`, `generate` and `chat` share.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::task::spawn_blocking;

use super::draft;
use super::out_of_memory;
use super::replies::ReplyFlags;
use crate::startup::{self, EngineArgs, Machine, SharedDevice};
use slabserve_engine::EngineThread;
use slabserve_files::hub::{self, DEFAULT_MODEL, HubOptions};
use slabserve_frontend::media::{MediaOptions, Vision, has_processor_config};
use slabserve_frontend::request::{Engine, Sampling};
use slabserve_frontend::service::{Service, Settings};
use slabserve_frontend::text::ModelText;

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Model")]
pub struct Source {
    #[arg(value_name = "MODEL", help = format!("A hub id (org/name or org/name:QUANT), a folder or a GGUF file [default: {DEFAULT_MODEL}]"))]
    named: Option<String>,

    /// The model, as an alternative to the MODEL argument
    #[arg(short, long, conflicts_with = "named")]
    model: Option<String>,

    #[command(flatten)]
    hub: HubOptions,
}

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct ModelOptions {
    #[command(flatten)]
    source: Source,

    #[command(flatten)]
    pub engine: EngineArgs,

    #[command(flatten)]
    replies: ReplyFlags,

    #[command(flatten)]
    media: MediaOptions,
}

/// A model whose files are on this machine.
#[derive(Debug)]
pub struct LocatedModel {
    pub dir: PathBuf,
    pub options: ModelOptions,
}

impl Source {
    fn name(&self) -> &str {
        self.named.as_deref().or(self.model.as_deref()).unwrap_or(DEFAULT_MODEL)
    }

    pub async fn locate(&self) -> Result<PathBuf> {
        hub::locate(self.name(), &self.hub, startup::check).await
    }
}

impl ModelOptions {
    pub fn name(&self) -> &str {
        self.source.name()
    }

    /// Fails if MODEL is neither on this machine nor a hub id.
    pub fn check_name(&self) -> Result<()> {
        hub::check_name(self.name(), &self.source.hub)
    }

    /// Finds the mistakes in flags that need no model, so that they do not cost a download.
    pub fn check(&self) -> Result<()> {
        Sampling::resolve(&self.replies.sampling).context("bad sampling flag")?;
        self.media.check()
    }

    /// Downloads the model and its draft model if need be, or only their configs.
    pub async fn locate(mut self, config_only: bool) -> Result<LocatedModel> {
        self.source.hub.config_only = config_only;
        let dir = self.source.locate().await?;
        draft::locate(&mut self.engine, &self.source.hub).await?;
        Ok(LocatedModel { dir, options: self })
    }

    pub async fn print_estimate(self, machine: Machine) -> Result<()> {
        let LocatedModel { dir, options } = self.locate(true).await?;
        Ok(write!(io::stdout(), "{}", startup::estimate(&dir, &options.engine, machine)?)?)
    }

    /// The first of `names` is the model's name in replies. No adapter may have any of them.
    pub fn settings(&self, names: &[String]) -> Result<Settings> {
        self.check()?;
        let adapters = self.engine.adapters.names(names)?;
        Ok(Settings { adapters, ..self.replies.clone().into_settings(names[0].clone()) })
    }

    pub async fn load_for_terminal(self) -> Result<(Service, EngineThread)> {
        let default_adapter = self.engine.adapters.default(false)?;
        let settings = Settings { default_adapter, ..self.settings(&[self.name().into()])? };
        let model = self.locate(false).await?;
        let device = SharedDevice::start(&model.options.engine).await?;
        Ok((model.load(&device, settings, None).await?, device.thread))
    }
}

impl LocatedModel {
    pub async fn load(
        &self,
        device: &SharedDevice,
        settings: Settings,
        max_pool_bytes: Option<usize>,
    ) -> Result<Service> {
        let Self { dir, options } = self;
        let (text_dir, template) = (dir.clone(), options.replies.template());
        let draft_dir = options.engine.drafts.draft_model.clone();
        let load_text = move || {
            let mut text = ModelText::load_with_template(&text_dir, template.as_deref())?;
            text.try_grammars_in(startup::this_program()?);
            if let Some(dir) = draft_dir {
                draft::check_tokenizer(&dir, text.tokenizer.vocabulary())?;
            }
            anyhow::Ok(text)
        };
        // A load cannot be stopped, so a fault in the text has to be found before it.
        let text = spawn_blocking(load_text).await??;
        let engine =
            device.load(dir.clone(), options.engine.clone(), settings.label(), max_pool_bytes);
        let engine = engine.await.map_err(out_of_memory::explain)?;
        let load_vision =
            |geometry| Vision::load(dir, geometry, &options.media, startup::total_host_memory()?);
        let geometry = engine.limits().geometry.filter(|_| has_processor_config(dir));
        let vision = geometry.map(load_vision).transpose();
        let vision = vision.context("cannot take images (--no-vision does without)")?;
        Ok(Service::new(text, Arc::new(engine), settings)?.with_vision(vision))
    }
}
