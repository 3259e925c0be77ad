//! The flags and the loading that `serve`, `generate` and `chat` share.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use tokio::task::spawn_blocking;

use super::draft;
use super::replies::ReplyFlags;
use crate::startup::{self, EngineArgs};
use slabserve_engine::EngineHandle;
use slabserve_files::hub::{self, DEFAULT_MODEL, HubOptions};
use slabserve_frontend::media::{MediaOptions, Vision, has_processor_config};
use slabserve_frontend::request::{AdapterId, Engine, Sampling};
use slabserve_frontend::service::{Service, Settings};
use slabserve_frontend::text::ModelText;

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Source {
    #[arg(value_name = "MODEL", help = format!("A hub id or a folder [default: {DEFAULT_MODEL}]"))]
    named: Option<String>,

    /// The model, as an alternative to the MODEL argument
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

    #[command(flatten)]
    replies: ReplyFlags,

    #[command(flatten)]
    engine: EngineArgs,

    #[command(flatten)]
    media: MediaOptions,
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
    pub fn name(&self) -> &str {
        self.source.name()
    }

    pub async fn print_estimate(mut self, free: Option<ByteSize>) -> Result<()> {
        self.source.hub.config_only = true;
        draft::locate(&mut self.engine, &self.source.hub).await?;
        let estimate = startup::estimate(&self.source.locate().await?, &self.engine, free)?;
        Ok(write!(io::stdout(), "{estimate}")?)
    }

    pub async fn load_for_terminal(self) -> Result<(Service, Arc<EngineHandle>)> {
        let adapter = self.engine.adapters.default(false)?;
        self.load(Vec::new(), adapter, None).await
    }

    /// The first of `aliases` is the model's name in replies.
    pub async fn load_for_clients(
        self,
        aliases: Vec<String>,
    ) -> Result<(Service, Arc<EngineHandle>)> {
        let (default, base) = (self.engine.adapters.default(true)?, self.engine.adapters.base()?);
        self.load(aliases, default, base).await
    }

    async fn load(
        mut self,
        mut aliases: Vec<String>,
        default_adapter: Option<AdapterId>,
        base_adapter: Option<AdapterId>,
    ) -> Result<(Service, Arc<EngineHandle>)> {
        // MODEL is always a name too, but if there is an alias, an adapter may take that name.
        let reserved = aliases.len().max(1);
        aliases.push(self.source.name().to_owned());
        // A mistake in a flag should not cost a download.
        Sampling::resolve(&self.replies.sampling).context("bad sampling flag")?;
        self.media.check()?;
        let adapters = self.engine.adapters.names(&aliases[..reserved])?;
        let dir = self.source.locate().await?;
        let (text_dir, template) = (dir.clone(), self.replies.template());
        draft::locate(&mut self.engine, &self.source.hub).await?;
        let draft_dir = self.engine.drafts.draft_model.clone();
        let load_text = move || {
            let mut text = ModelText::load_with_template(&text_dir, template.as_deref())?;
            text.try_grammars_in(this_program()?);
            if let Some(dir) = draft_dir {
                draft::check_tokenizer(&dir, text.tokenizer.vocabulary())?;
            }
            Ok(text)
        };
        let text = async { spawn_blocking(load_text).await? };
        let (engine, text) = tokio::try_join!(startup::start(dir.clone(), self.engine), text)?;
        let engine = Arc::new(engine);
        let load_vision =
            |geometry| Vision::load(&dir, geometry, &self.media, startup::total_host_memory()?);
        let geometry = engine.limits().geometry.filter(|_| has_processor_config(&dir));
        let vision = geometry.map(load_vision).transpose();
        let vision = vision.context("cannot take images (--no-vision does without)")?;
        let settings = self.replies.into_settings(aliases.remove(0));
        let settings = Settings { aliases, adapters, default_adapter, base_adapter, ..settings };
        Ok((Service::new(text, engine.clone(), settings)?.with_vision(vision), engine))
    }
}

/// Linux's link still leads to this version after an upgrade has replaced the file.
fn this_program() -> std::io::Result<std::path::PathBuf> {
    let link = std::path::Path::new("/proc/self/exe");
    if link.exists() { Ok(link.into()) } else { std::env::current_exe() }
}
