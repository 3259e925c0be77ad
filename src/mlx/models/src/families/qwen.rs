//! Qwen2 (arXiv 2407.10671) and Qwen3 (arXiv 2505.09388): Llama with changes to attention.

use anyhow::Result;
use serde::Deserialize;

use super::llama::Llama;
use crate::Decoder;
use crate::config::ModelConfig;
use crate::layers::sliding_windows;
use crate::weights::Weights;

pub fn load_qwen2(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    read_qwen2(config)?.build(config, weights)
}

pub fn load_qwen3(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    read_qwen3(config)?.build(config, weights)
}

/// For a pooler, which needs no logits. Embedding models are saved without `model.` in their names.
pub fn load_headless_qwen3(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let mut llama = read_qwen3(config)?;
    llama.decoder.find_text_model(weights);
    (llama.decoder.tied, llama.decoder.names.head) = (true, llama.decoder.names.embedding.clone());
    llama.build(config, weights)
}

/// Qwen2's queries, keys and values have biases.
pub fn read_qwen2(config: &ModelConfig) -> Result<Llama> {
    let mut llama = read(config, None)?;
    (llama.attention.qkv_bias, llama.attention.o_bias) = (true, false);
    Ok(llama)
}

/// Qwen3 normalises each query and key head.
pub fn read_qwen3(config: &ModelConfig) -> Result<Llama> {
    let mut llama = read(config, Some(128))?;
    llama.attention.head_norms = Some((["q_norm", "k_norm"], llama.decoder.eps));
    Ok(llama)
}

#[derive(Deserialize)]
struct Fields {
    use_sliding_window: Option<bool>,
    /// Despite its name, this counts the layers before the first that slides.
    max_window_layers: Option<usize>,
}

fn read(config: &ModelConfig, default_head_dim: Option<usize>) -> Result<Llama> {
    let mut llama = Llama::read(config, 32_768, default_head_dim)?;
    let fields: Fields = config.parse()?;
    if fields.use_sliding_window == Some(true) {
        llama.windows =
            sliding_windows(config, llama.decoder.layers, fields.max_window_layers.unwrap_or(28))?;
    }
    Ok(llama)
}
