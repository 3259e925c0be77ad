//! Chooses the files of a repository that serving needs.

use std::path::Path;

use anyhow::{Result, ensure};

use super::listing::stays_inside;
use crate::shards::{INDEX, SINGLE, Shards};
use crate::{gguf, sentence_transformers};

/// The config and the tokenizer of a repository that has the `available` files.
pub fn essential_files(available: &[String]) -> [&'static str; 2] {
    let mut tokenizers = ["tokenizer.json", "tekken.json"].into_iter();
    let tokenizer = tokenizers.find(|name| available.iter().any(|file| file == name));
    ["config.json", tokenizer.unwrap_or("tokenizer.json")]
}

/// These files are fetched if the repository has them.
pub const OPTIONAL: [&str; 13] = [
    "generation_config.json",
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    INDEX,
];

/// Those of the `available` files that say how the model embeds or reranks.
pub fn pooling_files(available: &[String]) -> impl Iterator<Item = &str> {
    available.iter().map(String::as_str).filter(|name| sentence_transformers::is_own_file(name))
}

/// The weight files of a repository that has the `available` files, and its index in `folder`.
/// The caller reports those of the result that are not available.
pub fn weight_files(folder: &Path, available: &[String]) -> Result<Vec<String>> {
    let Shards { files, .. } = Shards::among(folder, available)?;
    for file in &files {
        ensure!(
            stays_inside(file) && file.ends_with(".safetensors"),
            "{INDEX} names {file:?}, which is not a safetensors file of this model"
        );
    }
    Ok(if files.is_empty() { vec![SINGLE.to_owned()] } else { files.into_iter().collect() })
}

/// Where there are both, safetensors are used unless a tag asks for GGUF.
pub fn holds_only_gguf(available: &[String]) -> bool {
    available.iter().any(|name| gguf::has_extension(name))
        && !available.iter().any(|name| name.ends_with(".safetensors"))
}

/// The GGUF files that `tag` picks, or `None` if the model is the repository's safetensors.
pub fn gguf_files(available: &[String], tag: Option<&str>) -> Result<Option<Vec<String>>> {
    (tag.is_some() || holds_only_gguf(available)).then(|| gguf::choose(available, tag)).transpose()
}
