//! Tells a folder or a file from a hub id. Only what has the form `org/name` is sent to the hub.

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::cache::files_under;
use super::selection::holds_only_gguf;
use crate::gguf;

/// Ollama writes one of these before a hub id.
const HOSTS: [&str; 2] = ["hf.co/", "huggingface.co/"];

#[derive(Debug, PartialEq, Eq)]
pub enum ModelSource {
    Folder(PathBuf),
    Gguf(PathBuf),
    /// A repository, and the tag after its colon, which picks among its GGUF files.
    Hub(RepoId, Option<String>),
}

impl ModelSource {
    pub fn identify(model: &str, models_dir: Option<&Path>) -> Result<Self> {
        let path = Path::new(model);
        if path.is_dir() {
            let files = files_under(path, 0);
            if !holds_only_gguf(&files) {
                return Ok(Self::Folder(path.to_owned()));
            }
            let chosen = gguf::choose(&files, None).with_context(|| format!("cannot use {model}"));
            return Ok(Self::Gguf(path.join(&chosen?[0])));
        }
        if path.exists() {
            ensure!(
                path.is_file() && (gguf::has_extension(model) || gguf::has_magic(path)),
                "{model} is a file, but not GGUF. Give the folder that holds config.json, \
                 tokenizer.json and the safetensors weights"
            );
            return Ok(Self::Gguf(path.to_owned()));
        }

        // The whole name must match, because two organisations may each have a model of one name.
        match models_dir.map(|dir| dir.join(model)) {
            Some(folder) if folder.join("config.json").is_file() => {
                return Ok(Self::Folder(folder));
            }
            Some(file) if gguf::has_magic(&file) => return Ok(Self::Gguf(file)),
            _ => {}
        }
        let id = HOSTS.iter().find_map(|host| model.strip_prefix(host)).unwrap_or(model);
        let (id, tag) = id.split_once(':').map_or((id, None), |(id, tag)| (id, Some(tag)));
        ensure!(tag.is_some() || !gguf::has_extension(id), "there is no GGUF file `{model}`");
        match RepoId::parse(id) {
            Some(repo) if extension(path) != "safetensors" && tag != Some("") => {
                Ok(Self::Hub(repo, tag.map(String::from)))
            }
            _ if tag.is_some() && !id.contains('/') => bail!(
                "`{model}` is not a hub id, and Ollama's library is not read. Give a Hugging Face \
                 id (org/name or org/name:QUANT), such as Qwen/Qwen3-8B-GGUF:Q4_K_M, or the file \
                 after FROM in `ollama show --modelfile {model}`"
            ),
            _ => bail!(
                "there is no folder `{model}`, and it is not a hub id (org/name or org/name:QUANT), \
                 such as Qwen/Qwen3-8B"
            ),
        }
    }
}

fn extension(path: &Path) -> OsString {
    path.extension().unwrap_or_default().to_ascii_lowercase()
}

/// A well-formed `owner/name`, safe to put in a URL or a folder name.
#[derive(Debug, PartialEq, Eq)]
pub struct RepoId {
    pub owner: String,
    pub name: String,
}

impl RepoId {
    pub fn parse(id: &str) -> Option<Self> {
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
                // In the cache, `--` stands for the slash.
                && !part.contains("--")
        };
        let (owner, name) = id.split_once('/')?;
        (is_name(owner) && is_name(name))
            .then(|| Self { owner: owner.to_owned(), name: name.to_owned() })
    }
}

impl fmt::Display for RepoId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)
    }
}
