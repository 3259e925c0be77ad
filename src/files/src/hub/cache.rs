//! One repository's place in the Hugging Face cache, laid out as Python's tools lay it out.
//!
//! ```text
//! .locks/models--org--name/<hash>.lock   held while that blob is written
//! models--org--name/
//!   refs/<revision>                      the commit that a branch or tag stood for
//!   trees/<commit>.json                  the listing
//!   blobs/<hash>                         contents; `<hash>.incomplete` until checked
//!   snapshots/<commit>/<file>            links to blobs: the folder a model is loaded from
//!   headers/<commit>/<file>              the start of a GGUF file, to check it by
//! ```

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::listing::{ListedFile, Listing, is_commit};
use super::selection::{OPTIONAL, essential_files, gguf_files, pooling_files, weight_files};
use super::source::RepoId;
use crate::shards::INDEX;

pub struct RepoCache {
    pub root: PathBuf,
    pub locks: PathBuf,
}

impl RepoCache {
    pub fn new(cache_dir: &Path, repo: &RepoId) -> Self {
        let name = format!("models--{}--{}", repo.owner, repo.name);
        Self { root: cache_dir.join(&name), locks: cache_dir.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> Snapshot<'_> {
        Snapshot { cache: self, commit: commit.to_owned() }
    }

    /// Returns the snapshot that `revision` stood for when it was last downloaded.
    pub fn snapshot_of(&self, revision: &str) -> Option<Snapshot<'_>> {
        let saved = fs::read_to_string(self.root.join("refs").join(revision));
        let commit = saved.as_deref().map_or(revision, str::trim);
        is_commit(commit).then(|| self.snapshot(commit))
    }

    pub fn blob(&self, file: &ListedFile) -> PathBuf {
        self.root.join("blobs").join(file.blob_name())
    }

    pub fn lock(&self, file: &ListedFile) -> PathBuf {
        self.locks.join(format!("{}.lock", file.blob_name()))
    }

    /// Another process reads the old content or the new, never a part.
    fn write_atomically(&self, path: &Path, content: &[u8]) -> Result<()> {
        let temporary = self.root.join(format!(".{:x}.incomplete", rand::random::<u64>()));
        create_parent(path)?;
        fs::write(&temporary, content)
            .and_then(|()| fs::rename(&temporary, path))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

/// The cached files of one commit.
pub struct Snapshot<'a> {
    cache: &'a RepoCache,
    commit: String,
}

/// The files that a snapshot lacks.
#[derive(Default)]
pub struct MissingFiles {
    /// The GGUF file that is the model, if its folder is not.
    pub gguf: Option<String>,
    /// The config, the tokenizer and the weights.
    pub essential: Vec<String>,
    /// Other files that the listing names. They hold stop tokens, templates and image sizes.
    pub listed: Vec<String>,
    /// With no saved listing, the other files that the repository may have.
    pub unknown: Vec<String>,
}

impl MissingFiles {
    /// The files without which the model must not start.
    pub fn required(&self) -> Vec<&str> {
        self.essential.iter().chain(&self.listed).map(String::as_str).collect()
    }
}

impl Snapshot<'_> {
    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn folder(&self) -> PathBuf {
        self.cache.root.join("snapshots").join(&self.commit)
    }

    /// Returns the folder of the headers of GGUF files, which are fetched before their weights.
    pub fn headers(&self) -> PathBuf {
        self.cache.root.join("headers").join(&self.commit)
    }

    pub fn save_header(&self, name: &str, header: &[u8]) -> Result<()> {
        self.cache.write_atomically(&self.headers().join(name), header)
    }

    pub fn missing_files(&self, tag: Option<&str>) -> Result<MissingFiles> {
        let listing = fs::read(self.listing_path()).ok().and_then(|json| Listing::from_json(&json));
        let present = || files_under(&self.folder(), 1);
        let available = listing.as_ref().map_or_else(present, Listing::names);
        let is_listed = |name: &str| listing.as_ref().is_none_or(|l| l.get(name).is_some());
        let lacks = |name: &String| match &listing {
            Some(listing) => !listing.get(name).is_some_and(|file| self.holds(name, file)),
            None => !self.folder().join(name).is_file(),
        };

        let Ok(gguf) = gguf_files(&available, tag) else {
            // The repository may have gained the file since.
            let essential = vec![format!("a GGUF file for `{}`", tag.unwrap_or("latest"))];
            return Ok(MissingFiles { essential, ..MissingFiles::default() });
        };
        if let Some(mut essential) = gguf {
            let gguf = essential.first().cloned();
            essential.retain(lacks);
            return Ok(MissingFiles { gguf, essential, ..MissingFiles::default() });
        }

        let mut essential = essential_files(&available).map(String::from).to_vec();
        let index = INDEX.to_owned();
        if available.contains(&index) && lacks(&index) {
            essential.push(index);
        } else {
            essential.extend(weight_files(&self.folder(), &available)?);
        }
        essential.retain(lacks);
        let optional = OPTIONAL.into_iter().filter(|name| is_listed(name));
        let optional = optional.chain(pooling_files(&available)).map(String::from);
        let optional = optional.filter(|name| lacks(name) && !essential.contains(name)).collect();
        let (listed, unknown) =
            if listing.is_some() { (optional, Vec::new()) } else { (Vec::new(), optional) };
        Ok(MissingFiles { gguf: None, essential, listed, unknown })
    }

    pub fn holds(&self, name: &str, file: &ListedFile) -> bool {
        has_size(&self.folder().join(name), file.size)
    }

    /// Saves what a later start needs to judge this snapshot with no network.
    pub fn record(&self, revision: &str, listing: &Listing) -> Result<()> {
        self.cache.write_atomically(&self.listing_path(), &serde_json::to_vec(listing)?)?;
        if revision != self.commit {
            let reference = self.cache.root.join("refs").join(revision);
            self.cache.write_atomically(&reference, self.commit.as_bytes())?;
        }
        Ok(())
    }

    /// Gives a finished blob its name. The link is relative, so that the cache can be moved.
    pub fn link(&self, name: &str, file: &ListedFile) -> Result<()> {
        let link = self.folder().join(name);
        let to_root = "../".repeat(2 + name.matches('/').count());
        create_parent(&link)?;
        let cleared = if link.symlink_metadata().is_ok() { fs::remove_file(&link) } else { Ok(()) };
        cleared
            .and_then(|()| {
                std::os::unix::fs::symlink(format!("{to_root}blobs/{}", file.blob_name()), &link)
            })
            .with_context(|| format!("cannot link {}", link.display()))
    }

    fn listing_path(&self) -> PathBuf {
        self.cache.root.join("trees").join(format!("{}.json", self.commit))
    }
}

/// Names what is in `folder`, and in its subfolders down to `depth`.
pub fn files_under(folder: &Path, depth: usize) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.filter_map(|it| it.file_name().into_string().ok()));
    for name in if depth > 0 { names.clone() } else { Vec::new() } {
        let inner = files_under(&folder.join(&name), depth - 1);
        names.extend(inner.iter().map(|inner| format!("{name}/{inner}")));
    }
    names
}

pub fn has_size(path: &Path, size: u64) -> bool {
    path.metadata().is_ok_and(|found| found.is_file() && found.len() == size)
}

pub fn create_parent(path: &Path) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)
        .with_context(|| format!("cannot create {} (see --models-dir)", folder.display()))
}
