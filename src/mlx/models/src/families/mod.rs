//! The registry: one line for each `model_type`.

mod llama;
mod mistral;
mod qwen;

use anyhow::{Context, Result};

use crate::Architecture;
use crate::config::Config;

type Recognise = fn(&Config) -> Result<Box<dyn Architecture>>;

const FAMILIES: &[(&str, Recognise)] = &[
    ("llama", llama::llama),
    ("mistral", mistral::mistral),
    ("qwen2", qwen::qwen2),
    ("qwen3", qwen::qwen3),
];

pub fn recognise(config: &Config) -> Result<Box<dyn Architecture>> {
    let model_type = config.0["model_type"].as_str().context("config.json has no model_type")?;
    let (_, recognise) =
        FAMILIES.iter().find(|(name, _)| *name == model_type).with_context(|| {
            let known: Vec<_> = FAMILIES.iter().map(|(name, _)| *name).collect();
            format!(
                "the architecture {model_type:?} is not supported; these are: {}",
                known.join(", ")
            )
        })?;
    recognise(config)
}
