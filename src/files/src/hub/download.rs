//! Downloads the files that a snapshot needs for serving.

use std::fmt;
use std::fs::{File, TryLockError};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::{TryStreamExt, stream};

use super::cache::{RepoCache, Snapshot, create_parent, has_size};
use super::gguf_header::fetch_header;
use super::listing::{ListedFile, Listing};
use super::progress::Progress;
use super::remote::Remote;
use super::selection::{OPTIONAL, essential_files, gguf_files, pooling_files, weight_files};
use super::settings::HubSettings;
use super::source::RepoId;
use super::transfer::Transfer;

const FILES_AT_ONCE: usize = 4;
const LOCK_POLL: Duration = Duration::from_millis(100);

/// Marks the error of a model that failed its check, which is no failure to download.
#[derive(Debug)]
pub struct Unservable(String);

impl fmt::Display for Unservable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} cannot be served, so its weights were not downloaded", self.0)
    }
}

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
    let gguf = gguf_files(&available, settings.tag.as_deref())?;
    if gguf.is_none() {
        check_is_servable(repo, &available)?;
    }
    snapshot.record(revision, &listing)?;

    let download = Download { repo, remote, cache, snapshot, listing, settings, progress };
    match gguf {
        Some(splits) => download.gguf(&splits).await,
        None => download.safetensors(&available).await,
    }
}

fn check_is_servable(repo: &RepoId, available: &[String]) -> Result<()> {
    ensure!(
        available.iter().any(|name| name.ends_with(".safetensors")),
        "{repo} has no safetensors or GGUF weights. Use a copy in one of those formats, or load \
         it in transformers and call save_pretrained"
    );
    for name in essential_files(available) {
        ensure!(
            available.iter().any(|file| file == name),
            "{repo} has no {name}. Use a whole model in the format of transformers"
        );
    }
    Ok(())
}

struct Download<'a> {
    repo: &'a RepoId,
    remote: Remote<'a>,
    cache: &'a RepoCache,
    snapshot: Snapshot<'a>,
    listing: Listing,
    settings: &'a HubSettings,
    progress: &'a Progress,
}

impl Download<'_> {
    /// Returns the model's folder.
    async fn safetensors(&self, available: &[String]) -> Result<PathBuf> {
        let folder = self.snapshot.folder();
        let pooling = Vec::from_iter(pooling_files(available));
        if self.settings.config_only {
            // `config.json` comes last, since a later start takes it to mean that all are there.
            let with_length = pooling.first().map(|_| "tokenizer_config.json");
            let configs = pooling.into_iter().filter(|name| name.ends_with(".json"));
            self.fetch_all(&Vec::from_iter(configs.chain(with_length))).await?;
            return self.fetch("config.json").await.map(|()| folder);
        }
        // The small files come first: the index among them names the weights.
        self.fetch_all(&[&essential_files(available)[..], &OPTIONAL[..], &pooling].concat())
            .await?;
        let weights = weight_files(&folder, available)?;
        if !self.holds_all(&weights)? {
            self.check(folder.clone()).await?;
        }
        self.fetch_all(&weights).await.map(|()| folder)
    }

    /// Returns the first of the model's files.
    async fn gguf(&self, splits: &[String]) -> Result<PathBuf> {
        if !self.holds_all(splits)? {
            for name in splits {
                let size = self.listed(name)?.size;
                let header = fetch_header(&self.remote, self.snapshot.commit(), name, size).await;
                let header = header.with_context(|| format!("cannot read the header of {name}"))?;
                self.snapshot.save_header(name, &header)?;
            }
            let headers = self.snapshot.headers().join(&splits[0]);
            if self.settings.config_only {
                return Ok(headers);
            }
            self.check(headers).await?;
        }
        self.fetch_all(splits).await.map(|()| self.snapshot.folder().join(&splits[0]))
    }

    /// Fails if the repository lacks one of the files.
    fn holds_all(&self, names: &[String]) -> Result<bool> {
        let holds = |name: &String| Ok(self.snapshot.holds(name, self.listed(name)?));
        Ok(!names.iter().map(holds).collect::<Result<Vec<_>>>()?.contains(&false))
    }

    fn listed(&self, name: &str) -> Result<&ListedFile> {
        self.listing.get(name).with_context(|| format!("the repository {} lacks {name}", self.repo))
    }

    async fn check(&self, model: PathBuf) -> Result<()> {
        let Some(check) = self.settings.check else { return Ok(()) };
        let verdict = tokio::task::spawn_blocking(move || check(&model)).await?;
        verdict.context(Unservable(self.repo.to_string()))
    }

    async fn fetch_all(&self, names: &[impl AsRef<str>]) -> Result<()> {
        let fetches: Vec<_> = names.iter().map(|name| Ok(self.fetch(name.as_ref()))).collect();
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
