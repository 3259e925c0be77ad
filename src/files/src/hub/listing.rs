//! The files of a repository at one commit, with the sizes and hashes that prove a copy whole.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// Serialises to the `trees/<commit>.json` of Python's `huggingface_hub`, so each tool can use
/// the other's.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    format_version: u32,
    files: BTreeMap<String, ListedFile>,
}

#[derive(Serialize, Deserialize)]
pub struct ListedFile {
    pub size: u64,
    /// The git object id.
    pub blob_id: String,
    /// The hub gives a SHA-256 for large files only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xet_hash: Option<String>,
}

impl Listing {
    const FORMAT_VERSION: u32 = 1;

    /// Names and hashes become paths in the cache, so they are checked here, once.
    pub fn new(files: BTreeMap<String, ListedFile>) -> Result<Self> {
        for (name, file) in &files {
            ensure!(stays_inside(name), "the hub lists a file outside the repository: {name:?}");
            ensure!(is_hex(file.blob_name()), "the hub lists {name} with a malformed hash");
        }
        Ok(Self { format_version: Self::FORMAT_VERSION, files })
    }

    /// Returns `None` for a damaged or newer file, which then counts as absent.
    pub fn from_json(json: &[u8]) -> Option<Self> {
        let saved: Self = serde_json::from_slice(json).ok()?;
        Self::new(saved.files).ok().filter(|_| saved.format_version == Self::FORMAT_VERSION)
    }

    pub fn get(&self, name: &str) -> Option<&ListedFile> {
        self.files.get(name)
    }

    pub fn names(&self) -> Vec<String> {
        self.files.keys().cloned().collect()
    }
}

impl ListedFile {
    /// Returns the name of the file's content in the cache.
    pub fn blob_name(&self) -> &str {
        self.lfs_sha256.as_deref().unwrap_or(&self.blob_id)
    }
}

/// Whether `name`, joined to a folder, is something in that folder.
pub fn stays_inside(name: &str) -> bool {
    name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

pub fn is_commit(text: &str) -> bool {
    text.len() == 40 && is_hex(text)
}

fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
