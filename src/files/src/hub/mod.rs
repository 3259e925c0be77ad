//! Turns the MODEL argument into a complete model, a folder or a GGUF file, downloading what it
//! lacks.
//!
//! The cache is consulted before the network, so a model that is all there needs no connection.
//! A file has its real name only once it is whole and checked, so any download may be killed.

mod cache;
mod download;
mod gguf_header;
mod inventory;
mod listing;
mod progress;
mod rate_limit;
mod remote;
mod selection;
mod settings;
mod source;
#[cfg(test)]
mod tests;
mod transfer;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tracing::{debug, info, warn};

use cache::RepoCache;
use download::{Unservable, download};
pub use inventory::{Download, Inventory};
use settings::HubSettings;
use source::{ModelSource, RepoId};

use crate::gguf;

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[derive(Clone, Debug, Default, clap::Args)]
pub struct HubOptions {
    /// Folder to download into, in place of the Hugging Face cache. A model already at
    /// DIR/MODEL is used as it is
    #[arg(long, value_name = "DIR")]
    pub models_dir: Option<PathBuf>,

    /// Branch, tag or commit of a hub model [default: main]
    #[arg(long)]
    pub revision: Option<String>,

    /// GGUF file to use from a hub model, as an alternative to org/name:QUANT
    #[arg(long, value_name = "FILE")]
    pub hf_file: Option<String>,

    /// Never use the network, as with HF_HUB_OFFLINE=1
    #[arg(long)]
    pub offline: bool,

    /// Fetch only `config.json` and the configs of sentence-transformers, or the header of a GGUF file.
    #[arg(skip)]
    pub config_only: bool,
}

/// Says whether a model could be served, from its small files or its GGUF header.
pub type Check = fn(&Path) -> Result<()>;

/// Returns the folder or the GGUF file of `model`, which is one of those itself or a hub id. No
/// weights are downloaded unless they pass `check`.
pub async fn locate(model: &str, options: &HubOptions, check: Check) -> Result<PathBuf> {
    match ModelSource::identify(model, options.models_dir.as_deref())? {
        ModelSource::Folder(path) | ModelSource::Gguf(path) => {
            check_local(model, &path, options).map(|()| path)
        }
        ModelSource::Hub(repo, tag) => {
            let mut settings = HubSettings::new(options, |name| std::env::var(name).ok())?;
            (settings.tag, settings.check) = (settings.tag.or(tag), Some(check));
            locate_on_hub(&repo, &settings).await
        }
    }
}

/// Fails if `model` is neither a folder, a GGUF file nor a hub id. It does not use the network.
pub fn check_name(model: &str, options: &HubOptions) -> Result<()> {
    ModelSource::identify(model, options.models_dir.as_deref()).map(drop)
}

fn check_local(model: &str, path: &Path, options: &HubOptions) -> Result<()> {
    let (shown, kind) = (path.display(), if gguf::is_gguf(path) { "file" } else { "folder" });
    for (flag, value) in [("--revision", &options.revision), ("--hf-file", &options.hf_file)] {
        ensure!(
            value.is_none(),
            "{flag} applies only to hub models, but {model} is the {kind} {shown}"
        );
    }
    ensure!(
        gguf::is_gguf(path) || path.join("config.json").is_file(),
        "{shown} holds no model: it has no config.json and no GGUF file"
    );
    if path != Path::new(model) {
        info!("using the {kind} {shown} for {model}");
    }
    Ok(())
}

async fn locate_on_hub(repo: &RepoId, settings: &HubSettings) -> Result<PathBuf> {
    let cache = RepoCache::new(&settings.cache_dir, repo);
    // A mistyped relative path looks like a hub id.
    let mut shortfall = format!(
        "there is no folder `{repo}`; the hub model {repo} ({}) is not in {}",
        settings.revision,
        settings.cache_dir.display()
    );
    // Anyone may register an organisation with the name of a local folder.
    let may_be_typo = Path::new(&repo.owner).is_dir();
    let mut revision = settings.revision.clone();

    if let Some(snapshot) = cache.snapshot_of(&settings.revision) {
        let tag = settings.tag.as_deref();
        let mut files = snapshot.missing_files(tag)?;
        let is_folder = tag.is_none() && files.gguf.is_none();
        if settings.config_only && is_folder && snapshot.folder().join("config.json").is_file() {
            return Ok(snapshot.folder());
        }
        if let Some(first) = files.gguf.as_ref().filter(|_| settings.config_only)
            && gguf::splits(first).iter().all(|name| snapshot.headers().join(name).is_file())
        {
            return Ok(snapshot.headers().join(first));
        }
        let may_ask = !settings.offline && !may_be_typo;
        if may_ask && files.required().is_empty() && !files.unknown.is_empty() {
            fetch_unlisted(repo, snapshot.commit(), &cache, settings).await;
            files = snapshot.missing_files(tag)?;
        }
        if files.required().is_empty() {
            if !files.unknown.is_empty() {
                warn!("the cached {repo} may be incomplete: no {}", files.unknown.join(", "));
            }
            return Ok(files.gguf.map_or(snapshot.folder(), |file| snapshot.folder().join(file)));
        }
        if files.essential.is_empty() {
            // The branch may have moved, and a small file should not bring new weights with it.
            revision = snapshot.commit().to_owned();
        }
        shortfall = format!(
            "the copy of {repo} in {} lacks {}",
            settings.cache_dir.display(),
            files.required().join(", ")
        );
    }

    let model = settings.tag.as_ref().map_or(repo.to_string(), |tag| format!("{repo}:{tag}"));
    if may_be_typo {
        bail!(
            "{shortfall}. The hub is not asked, because `{}` is a local folder. If you mean the \
             hub model, run `slabserve download {model}` from another folder",
            repo.owner
        );
    }
    if settings.offline {
        bail!(
            "{shortfall}. Run `slabserve download {model}` with a network, and without --offline \
             or HF_HUB_OFFLINE"
        );
    }
    match download(repo, &revision, &cache, settings).await {
        Err(error) if error.is::<Unservable>() => Err(error),
        outcome => outcome.with_context(|| format!("{shortfall}, and the download failed")),
    }
}

/// Another tool may have fetched the weights but saved no listing, so nothing shows whether a file
/// is missing. The hub gets only a moment to tell. Once it has, every listed file is waited for.
async fn fetch_unlisted(repo: &RepoId, commit: &str, cache: &RepoCache, settings: &HubSettings) {
    let download = download(repo, commit, cache, settings);
    match tokio::time::timeout(settings.listing_timeout, download).await {
        Ok(Ok(_)) => {}
        Ok(Err(error)) => debug!("could not top up {repo}: {error:#}"),
        Err(_) => debug!("could not top up {repo}: the hub is too slow"),
    }
}
