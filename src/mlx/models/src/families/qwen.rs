//! Qwen2 (arXiv 2407.10671) and Qwen3 (arXiv 2505.09388): Llama with changes to attention.

use anyhow::Result;
use serde::Deserialize;

use super::llama::Llama;
use crate::Model;
use crate::config::Config;
use crate::layers::sliding_windows;
use crate::weights::Weights;

pub fn load_qwen2(config: &Config, weights: &Weights) -> Result<Model> {
    read_qwen2(config)?.build(config, weights)
}

pub fn load_qwen3(config: &Config, weights: &Weights) -> Result<Model> {
    read_qwen3(config)?.build(config, weights)
}

/// Queries, keys and values have biases.
pub fn read_qwen2(config: &Config) -> Result<Llama> {
    let mut llama = read(config, None)?;
    (llama.attention.qkv_bias, llama.attention.o_bias) = (true, false);
    Ok(llama)
}

/// Each query and key head is normalised.
pub fn read_qwen3(config: &Config) -> Result<Llama> {
    let mut llama = read(config, Some(128))?;
    llama.attention.head_norms = Some((["q_norm", "k_norm"], llama.outline.eps));
    Ok(llama)
}

#[derive(Deserialize)]
struct Fields {
    use_sliding_window: Option<bool>,
    /// Despite its name, how many layers come before the first that slides.
    max_window_layers: Option<usize>,
}

fn read(config: &Config, usual_head_dim: Option<usize>) -> Result<Llama> {
    let mut llama = Llama::read(config, 32_768, usual_head_dim)?;
    let fields: Fields = config.parse()?;
    if fields.use_sliding_window == Some(true) {
        llama.windows =
            sliding_windows(config, llama.outline.layers, fields.max_window_layers.unwrap_or(28))?;
    }
    Ok(llama)
}
