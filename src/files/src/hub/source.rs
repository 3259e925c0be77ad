//! Tells a folder from a hub id. Only what has the form `org/name` is sent to the hub.

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

const NOT_GGUF: &str = "and slabserve reads safetensors. Give the hub id or the folder of the model \
                        it was converted from";

#[derive(Debug, PartialEq, Eq)]
pub enum ModelSource {
    Folder(PathBuf),
    Hub(RepoId),
}

impl ModelSource {
    pub fn identify(model: &str, models_dir: Option<&Path>) -> Result<Self> {
        let path = Path::new(model);
        if path.is_dir() {
            let holds = |kind| {
                let mut files = path.read_dir().into_iter().flatten().flatten();
                files.any(|file| extension(&file.path()) == kind)
            };
            ensure!(holds("safetensors") || !holds("gguf"), "{model} holds GGUF files, {NOT_GGUF}");
            return Ok(Self::Folder(path.to_owned()));
        }
        ensure!(extension(path) != "gguf", "{model} is a GGUF file, {NOT_GGUF}");
        ensure!(
            !path.exists(),
            "{model} is a file. Give the folder that holds config.json, tokenizer.json and the \
             safetensors weights"
        );

        // The whole name must match, because two organisations may each have a model of one name.
        if let Some(folder) = models_dir.map(|dir| dir.join(model))
            && folder.join("config.json").is_file()
        {
            return Ok(Self::Folder(folder));
        }
        match RepoId::parse(model) {
            Some(repo) if extension(path) != "safetensors" => Ok(Self::Hub(repo)),
            _ => bail!("there is no folder `{model}`, and it is not a hub id (org/name)"),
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
