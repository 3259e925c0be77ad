//! Which of a repository's files serving needs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, ensure};

use super::listing::stays_inside;
use crate::read_json;

pub const ESSENTIAL: [&str; 2] = ["config.json", "tokenizer.json"];

/// Fetched if the repository has them.
pub const OPTIONAL: [&str; 9] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    INDEX,
];

pub const INDEX: &str = "model.safetensors.index.json";

/// The weight files of a model that has the `available` files. The index in `folder` decides,
/// unless it describes some other split of the weights, as it often does after a conversion.
///
/// Not every file returned need be available: the caller reports those that are not.
pub fn weight_files(folder: &Path, available: &[String]) -> Result<Vec<String>> {
    let indexed = indexed_shards(&folder.join(INDEX))?;
    let top_level: Vec<String> = (available.iter())
        .filter(|name| name.starts_with("model") && name.ends_with(".safetensors"))
        .filter(|name| !name.contains('/'))
        .cloned()
        .collect();

    Ok(if indexed.iter().any(|shard| available.contains(shard)) {
        indexed
    } else if let Some(first) = top_level.iter().min() {
        numbered_set(first).filter(|set| set.len() > top_level.len()).unwrap_or(top_level)
    } else if indexed.is_empty() {
        vec!["model.safetensors".to_owned()]
    } else {
        indexed
    })
}

fn indexed_shards(path: &Path) -> Result<Vec<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    if !path.exists() {
        return Ok(Vec::new());
    }
    let index: Index = read_json(path)?;
    let shards: BTreeSet<String> = index.weight_map.into_values().collect();
    for shard in &shards {
        ensure!(
            stays_inside(shard) && shard.ends_with(".safetensors"),
            "{} names {shard:?}, which is not a safetensors file of this model",
            path.display()
        );
    }
    Ok(shards.into_iter().collect())
}

/// All three names, given `model-00002-of-00003.safetensors`.
fn numbered_set(shard: &str) -> Option<Vec<String>> {
    let (numbered, total) = shard.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
    let (stem, number) = numbered.rsplit_once('-')?;
    // A few publishers count from zero.
    let first = number.parse::<usize>().ok()?.min(1);
    let name = |n| format!("{stem}-{n:0width$}-of-{total}.safetensors", width = number.len());
    Some((first..).take(total.parse::<u16>().ok()?.into()).map(name).collect())
}
