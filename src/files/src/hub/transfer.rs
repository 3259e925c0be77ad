//! Downloads one file, resuming after whatever an earlier attempt or process left behind.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::StreamExt;
use hf_hub::HFError;
use indicatif::ProgressBar;
use reqwest::StatusCode;
use sha2::{Digest, Sha256};

use super::cache::create_parent;
use super::listing::ListedFile;
use super::progress::Progress;
use super::remote::Remote;

/// This limit counts only attempts in a row that get no further than any before them.
const MAX_RETRIES: u32 = 5;

pub struct Transfer<'a> {
    pub remote: &'a Remote<'a>,
    pub commit: &'a str,
    pub name: &'a str,
    pub file: &'a ListedFile,
    pub progress: &'a Progress,
    pub retry_delay: Duration,
}

/// How an attempt failed, which decides where the next one starts.
enum AttemptError {
    /// The bytes so far are good.
    Interrupted(anyhow::Error),
    /// The bytes so far cannot be trusted or continued.
    StartOver(anyhow::Error),
    Fatal(anyhow::Error),
}

impl From<io::Error> for AttemptError {
    fn from(error: io::Error) -> Self {
        Self::Fatal(anyhow::Error::new(error).context("cannot write to the cache"))
    }
}

impl Transfer<'_> {
    /// The caller holds the blob's lock.
    pub async fn save_as(&self, blob: &Path) -> Result<()> {
        let partial_path = blob.with_extension("incomplete");
        create_parent(blob)?;
        let mut partial = (File::options().create(true).append(true).open(&partial_path))
            .with_context(|| format!("cannot open {}", partial_path.display()))?;
        let mut furthest = partial.metadata()?.len();
        let bar = self.progress.start(self.name, furthest, self.file.size);

        let mut retries = 0;
        while let Err(failure) = self.attempt(&mut partial, &partial_path, &bar).await {
            let cause = match failure {
                AttemptError::Interrupted(cause) => cause,
                AttemptError::StartOver(cause) => partial.set_len(0).map(|()| cause)?,
                AttemptError::Fatal(cause) => return Err(cause),
            };
            let reached = partial.metadata()?.len();
            if reached > furthest {
                (furthest, retries) = (reached, 0);
            }
            if retries == MAX_RETRIES {
                return Err(cause.context("gave up after repeated failures; run again to resume"));
            }
            self.progress.note(format_args!("retrying {}: {cause:#}", self.name));
            tokio::time::sleep(self.retry_delay * 2u32.pow(retries)).await;
            retries += 1;
        }

        // Without this, a power cut could leave the real name on unwritten data.
        tokio::task::spawn_blocking(move || partial.sync_all()).await??;
        fs::rename(&partial_path, blob)?;
        bar.finish();
        Ok(())
    }

    async fn attempt(
        &self,
        partial: &mut File,
        path: &Path,
        bar: &ProgressBar,
    ) -> Result<(), AttemptError> {
        let start = partial.metadata()?.len();
        if start < self.file.size {
            bar.set_position(start);
            bar.reset_eta();
            self.append_rest(partial, start, bar).await?;
        }
        let Some(mismatch) = self.find_mismatch(path).await? else { return Ok(()) };
        if start > 0 {
            return Err(AttemptError::StartOver(mismatch));
        }
        // The file came whole from the hub, so another attempt would bring the same bytes.
        partial.set_len(0)?;
        Err(AttemptError::Fatal(mismatch))
    }

    async fn append_rest(
        &self,
        partial: &mut File,
        start: u64,
        bar: &ProgressBar,
    ) -> Result<(), AttemptError> {
        let size = self.file.size;
        let range = (start > 0).then_some(start..size);
        let reply = self.remote.read(self.commit, self.name, range).await;
        let reply = reply.map_err(AttemptError::Fatal)?;
        let (announced, mut chunks) = reply.map_err(|error| self.classify(error))?;

        // hf-hub hides the status, and mirrors announce the whole size even for a part. So an
        // ignored range shows only as too many bytes or a wrong hash. With no hash to fall back
        // on, resume only if the announced length is that of the range.
        if start > 0 && self.file.lfs_sha256.is_none() && announced != Some(size - start) {
            return Err(AttemptError::StartOver(anyhow!("the hub does not resume this file")));
        }

        let mut position = start;
        while position <= size
            && let Some(chunk) = chunks.next().await
        {
            let chunk =
                chunk.map_err(|error| AttemptError::Interrupted(self.remote.explain(error)))?;
            // The chunk is written on this thread, so that no write can outlive a cancelled
            // download's lock.
            partial.write_all(chunk.as_ref())?;
            position += chunk.as_ref().len() as u64;
            bar.set_position(position);
        }
        if position < size {
            return Err(AttemptError::Interrupted(anyhow!("got {position} of {size} bytes")));
        }
        Ok(())
    }

    fn classify(&self, error: HFError) -> AttemptError {
        let failure = match &error {
            HFError::Http { context } if context.status == StatusCode::RANGE_NOT_SATISFIABLE => {
                AttemptError::StartOver
            }
            HFError::Http { context } if context.status.is_server_error() => {
                AttemptError::Interrupted
            }
            HFError::Request { .. } | HFError::Xet { .. } => AttemptError::Interrupted,
            _ => AttemptError::Fatal,
        };
        failure(self.remote.explain(error))
    }

    async fn find_mismatch(&self, path: &Path) -> io::Result<Option<anyhow::Error>> {
        let content = File::open(path)?;
        if content.metadata()?.len() != self.file.size {
            return Ok(Some(anyhow!("got more than the {} bytes listed", self.file.size)));
        }
        let Some(listed) = &self.file.lfs_sha256 else { return Ok(None) };
        let found = tokio::task::spawn_blocking(|| sha256(content)).await??;
        Ok((!found.eq_ignore_ascii_case(listed))
            .then(|| anyhow!("its SHA-256 is {found}, but the hub lists {listed}")))
    }
}

pub fn sha256(mut content: impl Read) -> io::Result<String> {
    let mut hasher = Sha256::new();
    let mut buffer = vec![0; 1 << 20];
    loop {
        match content.read(&mut buffer)? {
            0 => return Ok(const_hex::encode(hasher.finalize())),
            count => hasher.update(&buffer[..count]),
        }
    }
}
