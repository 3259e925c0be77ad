//! Decides which safetensors files hold a model's weights. Downloading and loading both ask here.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::read_json;

pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const SINGLE: &str = "model.safetensors";

/// The weight files of a model. They need not all exist, so that the caller can name a missing one.
pub struct Shards {
    pub(crate) files: BTreeSet<String>,
    /// The file of each tensor, if an index chose the files.
    weight_map: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Shards {
    pub fn single(file: &str) -> Self {
        Self { files: [file.to_owned()].into(), weight_map: BTreeMap::new() }
    }

    /// Chooses among the files in `dir`.
    pub fn in_folder(dir: &Path) -> Result<Self> {
        let index = Index::read(dir)?;
        let entries =
            fs::read_dir(dir).with_context(|| format!("cannot read {}", dir.display()))?;
        let names = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        // An index may name files in subfolders.
        let names = BTreeSet::from_iter(names.chain(index.weight_map.values().cloned()));
        let available = Vec::from_iter(names.into_iter().filter(|name| dir.join(name).exists()));
        let shards = Self::choose(index, &available);
        ensure!(!shards.files.is_empty(), "{} has no {SINGLE} and no shards of it", dir.display());
        if shards.weight_map.is_empty() && dir.join(INDEX).exists() {
            tracing::warn!(
                "{INDEX} names no file that exists; using the safetensors files beside it"
            );
        }
        Ok(shards)
    }

    /// Chooses among the `available` files of a repository, whose index is in `dir` if it has one.
    pub fn among(dir: &Path, available: &[String]) -> Result<Self> {
        Ok(Self::choose(Index::read(dir)?, available))
    }

    /// The index decides, unless it names only files that are gone, as converters often leave it.
    fn choose(Index { weight_map }: Index, available: &[String]) -> Self {
        let (indexed, by_name) = (weight_map.values().cloned(), files_by_name(available));
        let indexed = BTreeSet::from_iter(indexed);
        if by_name.is_empty() || indexed.iter().any(|file| available.contains(file)) {
            Self { files: indexed, weight_map }
        } else {
            Self { files: by_name, weight_map: BTreeMap::new() }
        }
    }

    /// Whether `tensor` is to be read from `file`. Another shard may hold an outdated copy.
    pub(crate) fn assigns(&self, tensor: &str, file: &str) -> bool {
        self.weight_map.get(tensor).is_none_or(|assigned| assigned == file)
    }
}

impl Index {
    /// A folder with no index gives an empty one.
    fn read(dir: &Path) -> Result<Self> {
        if !dir.join(INDEX).exists() {
            return Ok(Self::default());
        }
        let index: Self = read_json(&dir.join(INDEX))?;
        for file in index.weight_map.values() {
            let is_inside =
                Path::new(file).components().all(|it| matches!(it, Component::Normal(_)));
            ensure!(is_inside, "{INDEX} names {file:?}, which is outside the model's folder");
        }
        Ok(index)
    }
}

/// The single file, or else every top-level `model*.safetensors` and the shards that those imply.
fn files_by_name(available: &[String]) -> BTreeSet<String> {
    if available.iter().any(|name| name == SINGLE) {
        return [SINGLE.to_owned()].into();
    }
    let found = available.iter().filter(|name| {
        name.starts_with("model") && name.ends_with(".safetensors") && !name.contains('/')
    });
    let implied = found.clone().filter_map(|name| numbered_set(name, available)).flatten();
    found.cloned().chain(implied).collect()
}

/// The three names that `model-00002-of-00003.safetensors` implies. They count from zero if shard 0
/// is available. Such a set may also have a shard 3, as gpt-oss's do, but nothing implies that one.
fn numbered_set(shard: &str, available: &[String]) -> Option<Vec<String>> {
    let (numbered, total) = shard.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
    let (stem, number) = numbered.rsplit_once('-')?;
    let count =
        total.parse::<u16>().ok().filter(|&it| number.parse().is_ok_and(|n: u16| n <= it))?;
    let name = |n: u32| format!("{stem}-{n:0width$}-of-{total}.safetensors", width = number.len());
    let first = u32::from(!available.contains(&name(0)));
    Some((first..first + u32::from(count)).map(name).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shards(numbers: &[u32], total: u32) -> Vec<String> {
        numbers.iter().map(|n| format!("model-{n:05}-of-{total:05}.safetensors")).collect()
    }

    /// What a folder with these files loads. A repository with them must download the same.
    fn chosen(files: &[String]) -> Vec<String> {
        let dir = tempfile::tempdir().unwrap();
        let to_download = Shards::among(dir.path(), files).unwrap().files;
        for file in files {
            fs::write(dir.path().join(file), "").unwrap();
        }
        assert_eq!(Shards::in_folder(dir.path()).unwrap().files, to_download);
        to_download.into_iter().collect()
    }

    #[test]
    fn a_whole_set_of_shards_may_count_from_zero_or_from_one() {
        for numbers in [&[1, 2][..], &[0, 1], &[0, 1, 2]] {
            assert_eq!(chosen(&shards(numbers, 2)), shards(numbers, 2));
        }
    }

    #[test]
    fn a_missing_shard_is_implied_by_the_others() {
        assert_eq!(chosen(&shards(&[2], 3)), shards(&[1, 2, 3], 3));
        assert_eq!(chosen(&shards(&[0], 2)), shards(&[0, 1], 2));
        assert_eq!(chosen(&shards(&[0, 2], 2)), shards(&[0, 1, 2], 2));
    }

    #[test]
    fn with_no_index_the_single_file_outranks_shards() {
        assert_eq!(chosen(&[shards(&[1], 2), vec![SINGLE.into()]].concat()), [SINGLE]);
    }
}
