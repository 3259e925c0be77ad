//! Mistral (arXiv 2310.06825): Llama with a sliding window in every layer.

use anyhow::Result;

use super::llama::Llama;
use crate::Decoder;
use crate::config::ModelConfig;
use crate::layers::sliding_windows;
use crate::weights::Weights;

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    read(config)?.build(config, weights)
}

pub fn read(config: &ModelConfig) -> Result<Llama> {
    let mut llama = Llama::read(config, 131_072, None)?;
    llama.windows = sliding_windows(config, llama.decoder.layers, 0)?;
    Ok(llama)
}
