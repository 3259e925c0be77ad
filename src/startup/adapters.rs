//! The flags that load LoRA adapters.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use slabserve_core::AdapterId;
use slabserve_executor::AdapterConfig;

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Adapters")]
pub struct AdapterArgs {
    /// A LoRA adapter from PEFT or mlx-lm, which a request picks with `model: NAME`; may be repeated.
    /// A DIR with no NAME applies under the model's own name
    #[arg(long, value_name = "[NAME=]DIR", value_parser = Adapter::parse, value_delimiter = ',')]
    #[arg(aliases = ["adapter", "adapter-path"])]
    lora: Vec<Adapter>,

    /// A LoRA adapter whose effect is multiplied by SCALE; may be repeated
    #[arg(long, value_name = "[NAME=]DIR:SCALE", value_delimiter = ',')]
    #[arg(value_parser = Adapter::parse_scaled)]
    lora_scaled: Vec<Adapter>,

    /// The adapter for requests that pick none [default: a lone DIR without a NAME]
    #[arg(long, value_name = "NAME")]
    default_lora: Option<String>,

    /// Apply no adapter unless a request picks it
    #[arg(long, conflicts_with = "default_lora")]
    lora_init_without_apply: bool,
}

#[derive(Clone, Debug)]
struct Adapter {
    name: String,
    dir: PathBuf,
    scale: f32,
    is_named: bool,
}

impl AdapterArgs {
    pub fn add(&mut self, name: String, dir: PathBuf, scale: f32) {
        self.lora_scaled.push(Adapter { name, dir, scale, is_named: true });
    }

    pub fn dirs(&self) -> impl Iterator<Item = &Path> {
        self.all().map(|adapter| adapter.dir.as_path())
    }

    /// The adapters' configs, in id order.
    pub(super) fn configs(&self) -> Vec<AdapterConfig> {
        let config = |Adapter { name, dir, scale, .. }| AdapterConfig { name, dir, scale };
        self.all().cloned().map(config).collect()
    }

    fn all(&self) -> impl Iterator<Item = &Adapter> {
        self.lora.iter().chain(&self.lora_scaled)
    }

    /// The adapters' names, in id order. Each must differ from the others and from the model's
    /// names.
    pub fn names(&self, model_names: &[String]) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for Adapter { name, .. } in self.all() {
            ensure!(
                !model_names.contains(name),
                "the adapter {name} has the model's name: use --lora NAME=DIR"
            );
            ensure!(!names.contains(name), "two adapters are named {name}: use --lora NAME=DIR");
            names.push(name.clone());
        }
        Ok(names)
    }

    /// The adapter for requests that pick none. In a terminal, no request can pick one.
    pub fn default(&self, requests_can_pick: bool) -> Result<Option<AdapterId>> {
        if let Some(name) = &self.default_lora {
            let found = self.all().position(|adapter| adapter.name == *name);
            let problem = || format!("--default-lora is {name}, but no --lora has that name");
            return Ok(Some(AdapterId(found.with_context(problem)?)));
        }
        let is_meant = |it: &Adapter| !(it.is_named && requests_can_pick);
        let meant = self.all().enumerate().filter(|(_, it)| is_meant(it)).map(|(id, _)| id);
        match Vec::from_iter(meant.filter(|_| !self.lora_init_without_apply))[..] {
            [] => Ok(None),
            [only] => Ok(Some(AdapterId(only))),
            _ if requests_can_pick => bail!(
                "several adapters have no name, and adapters cannot be stacked: name them with \
                 --lora NAME=DIR, or add --lora-init-without-apply"
            ),
            _ => bail!("there are several adapters: choose one with --default-lora NAME"),
        }
    }

    /// The adapter for requests that name the model. As in llama-server, that is a lone bare
    /// folder, unless a flag says which adapter applies.
    pub fn base(&self) -> Result<Option<AdapterId>> {
        if self.default_lora.is_some() { Ok(None) } else { self.default(true) }
    }
}

impl Adapter {
    /// A folder given without a NAME is named after itself.
    fn parse(text: &str) -> Result<Self> {
        let named = text.split_once('=').filter(|_| !Path::new(text).is_dir());
        let dir = PathBuf::from(named.map_or(text, |(_, dir)| dir));
        let name = match named {
            Some((name, _)) => name.into(),
            None => {
                let whole = dir.canonicalize().unwrap_or_default();
                dir.file_name().or(whole.file_name()).unwrap_or_default().to_string_lossy().into()
            }
        };
        let adapter = Self { name, dir, scale: 1.0, is_named: named.is_some() };
        ensure!(
            !adapter.name.is_empty() && adapter.dir != Path::new(""),
            "must be NAME=DIR or DIR"
        );
        Ok(adapter)
    }

    fn parse_scaled(text: &str) -> Result<Self> {
        let parts = text.rsplit_once(':').and_then(|(it, scale)| Some((it, scale.parse().ok()?)));
        let parts = parts.filter(|&(_, scale)| f32::is_finite(scale));
        let (adapter, scale) = parts.context("must end in a colon and a number, as in DIR:0.5")?;
        Ok(Self { scale, ..Self::parse(adapter)? })
    }
}
