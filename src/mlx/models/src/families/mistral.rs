//! Mistral (arXiv 2310.06825): Llama with a sliding window in every layer.

use anyhow::Result;

use super::llama::Llama;
use crate::Model;
use crate::config::Config;
use crate::layers::sliding_windows;
use crate::weights::Weights;

pub fn load(config: &Config, weights: &Weights) -> Result<Model> {
    let mut llama = Llama::read(config, 131_072, None)?;
    llama.windows = sliding_windows(config, llama.outline.layers, 0)?;
    llama.build(config, weights)
}
