//! Turns the MODEL argument into a folder that holds a complete model, downloading what it lacks.
//!
//! The cache is consulted before the network, so a model that is all there needs no connection.
//! A file has its real name only once it is whole and checked, so any download may be killed.

mod cache;
mod download;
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
use download::download;
pub use inventory::{Download, Inventory};
use settings::HubSettings;
use source::{ModelSource, RepoId};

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

    /// Never use the network (also HF_HUB_OFFLINE=1)
    #[arg(long)]
    pub offline: bool,

    /// Fetch only `config.json`.
    #[arg(skip)]
    pub config_only: bool,
}

/// Returns the folder of `model`, which is a folder itself or a hub id.
pub async fn locate(model: &str, options: &HubOptions) -> Result<PathBuf> {
    match ModelSource::identify(model, options.models_dir.as_deref())? {
        ModelSource::Folder(folder) => check_folder(model, &folder, options).map(|()| folder),
        ModelSource::Hub(repo) => {
            let settings = HubSettings::new(options, |name| std::env::var(name).ok())?;
            locate_on_hub(&repo, &settings).await
        }
    }
}

fn check_folder(model: &str, folder: &Path, options: &HubOptions) -> Result<()> {
    let shown = folder.display();
    ensure!(
        options.revision.is_none(),
        "--revision applies only to hub models, but {model} is the folder {shown}"
    );
    ensure!(folder.join("config.json").is_file(), "{shown} holds no model: it has no config.json");
    if folder != Path::new(model) {
        info!("using the folder {shown} for {model}");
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
        if settings.config_only && snapshot.folder().join("config.json").is_file() {
            return Ok(snapshot.folder());
        }
        let mut files = snapshot.missing_files()?;
        let may_ask = !settings.offline && !may_be_typo;
        if may_ask && files.required().is_empty() && !files.unknown.is_empty() {
            fetch_unlisted(repo, snapshot.commit(), &cache, settings).await;
            files = snapshot.missing_files()?;
        }
        if files.required().is_empty() {
            if !files.unknown.is_empty() {
                warn!("the cached {repo} may be incomplete: no {}", files.unknown.join(", "));
            }
            return Ok(snapshot.folder());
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

    if may_be_typo {
        bail!(
            "{shortfall}. The hub is not asked, because `{}` is a local folder. If you mean the \
             hub model, run `slabserve download {repo}` from another folder",
            repo.owner
        );
    }
    if settings.offline {
        bail!(
            "{shortfall}. Run `slabserve download {repo}` with a network, and without --offline \
             or HF_HUB_OFFLINE"
        );
    }
    download(repo, &revision, &cache, settings)
        .await
        .with_context(|| format!("{shortfall}, and the download failed"))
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
