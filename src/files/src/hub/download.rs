//! Downloads the files that a snapshot needs for serving.

use std::fs::{File, TryLockError};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::{TryStreamExt, stream};

use super::cache::{RepoCache, Snapshot, create_parent, has_size};
use super::listing::{ListedFile, Listing};
use super::progress::Progress;
use super::remote::Remote;
use super::selection::{OPTIONAL, essential_files, weight_files};
use super::settings::HubSettings;
use super::source::RepoId;
use super::transfer::Transfer;

const FILES_AT_ONCE: usize = 4;
const LOCK_POLL: Duration = Duration::from_millis(100);

pub async fn download(
    repo: &RepoId,
    revision: &str,
    cache: &RepoCache,
    settings: &HubSettings,
) -> Result<PathBuf> {
    let progress = &Progress::default();
    let remote = Remote::new(repo, settings, progress)?;
    let snapshot = cache.snapshot(&remote.commit_of(revision).await?);
    let listing = remote.list(snapshot.commit()).await?;
    let available = listing.names();
    check_is_servable(repo, &available)?;
    snapshot.record(revision, &listing)?;

    let download = Download { remote, cache, snapshot, listing, settings, progress };
    if settings.config_only {
        return download.fetch("config.json").await.map(|()| download.snapshot.folder());
    }
    // The small files come first: the index among them names the weights.
    download.fetch_all(&[&essential_files(&available)[..], &OPTIONAL[..]].concat()).await?;

    let folder = download.snapshot.folder();
    let weights = weight_files(&folder, &available)?;
    let weights: Vec<&str> = weights.iter().map(String::as_str).collect();
    let mut absent = weights.clone();
    absent.retain(|name| download.listing.get(name).is_none());
    ensure!(absent.is_empty(), "the repository {repo} lacks {}", absent.join(", "));
    download.fetch_all(&weights).await?;
    Ok(folder)
}

fn check_is_servable(repo: &RepoId, available: &[String]) -> Result<()> {
    let has_any = |extension| available.iter().any(|name| name.ends_with(extension));
    let remedy = if has_any(".gguf") {
        "It holds GGUF files: use the model they were converted from, which its page names"
    } else {
        "Use a safetensors copy, or load it in transformers and call save_pretrained"
    };
    ensure!(has_any(".safetensors"), "{repo} has no safetensors weights. {remedy}");
    for name in essential_files(available) {
        ensure!(
            available.iter().any(|file| file == name),
            "{repo} has no {name}. Use a whole model in the format of transformers"
        );
    }
    Ok(())
}

struct Download<'a> {
    remote: Remote<'a>,
    cache: &'a RepoCache,
    snapshot: Snapshot<'a>,
    listing: Listing,
    settings: &'a HubSettings,
    progress: &'a Progress,
}

impl Download<'_> {
    async fn fetch_all(&self, names: &[&str]) -> Result<()> {
        let fetches: Vec<_> = names.iter().map(|name| Ok(self.fetch(name))).collect();
        stream::iter(fetches).try_buffer_unordered(FILES_AT_ONCE).try_collect().await
    }

    /// Does nothing for a file that the repository does not have.
    async fn fetch(&self, name: &str) -> Result<()> {
        let Some(file) = self.listing.get(name) else { return Ok(()) };
        let _lock = self.lock(name, file).await?;
        if self.snapshot.holds(name, file) {
            return Ok(());
        }
        let blob = self.cache.blob(file);
        if !has_size(&blob, file.size) {
            let transfer = Transfer {
                remote: &self.remote,
                commit: self.snapshot.commit(),
                name,
                file,
                progress: self.progress,
                retry_delay: self.settings.retry_delay,
            };
            transfer.save_as(&blob).await.with_context(|| format!("cannot download {name}"))?;
        }
        self.snapshot.link(name, file)
    }

    /// The system drops this lock when its holder dies, so a killed download blocks nobody.
    /// Polling, unlike a blocking wait, can be cancelled.
    async fn lock(&self, name: &str, file: &ListedFile) -> Result<File> {
        let path = self.cache.lock(file);
        let failure = || format!("cannot lock {}", path.display());
        create_parent(&path)?;
        let lock = File::create(&path).with_context(failure)?;
        let mut announced = false;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(lock),
                Err(TryLockError::Error(error)) => return Err(error).with_context(failure),
                Err(TryLockError::WouldBlock) if announced => tokio::time::sleep(LOCK_POLL).await,
                Err(TryLockError::WouldBlock) => {
                    self.progress.note(format_args!("waiting for another download of {name}"));
                    announced = true;
                }
            }
        }
    }
}
