//! Gemma (arXiv 2403.08295): Llama with GELU, a scaled embedding, and norms stored minus one.

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::decoder_config::DecoderConfig;
use super::gemma::scale_vocabulary;
use crate::Decoder;
use crate::config::{ModelConfig, Size};
use crate::layers::{AttentionConfig, Mlp, Rotary, SelfAttention, activation_fn};
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    intermediate_size: Size,
    /// The first configs have only `hidden_act`, and that wrongly names the exact GELU.
    hidden_activation: Option<String>,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({"rope_theta": 1e4, "tie_word_embeddings": true}));
    let decoder = DecoderConfig::of_any_activation(config, 8192)?;
    let Fields { intermediate_size: Size(width), hidden_activation } = config.parse()?;
    let function = activation_fn(hidden_activation.as_deref().unwrap_or("gelu_pytorch_tanh"))?;
    let attention = AttentionConfig::read(config, Some(256))?;
    let mut weights = weights.clone();
    weights.norm_offset = 1.0;

    let rotary = Rotary::read(config, attention.spec.head_dim, decoder.context)?;
    let model = decoder.build(&weights, rotary, |index| {
        let block = weights.at("model.layers").at(index);
        let self_attn = SelfAttention::load(&block.at("self_attn"), &attention, None)?;
        let sizes = [decoder.hidden, width];
        let mlp = Mlp::gated(&block.at("mlp"), Mlp::GATED_NAMES, sizes, function, false)?;
        decoder.block(&block, self_attn, Box::new(mlp))
    })?;
    scale_vocabulary(model, weights.backend, None)
}
