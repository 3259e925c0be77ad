//! DeepSeek-V3 (arXiv 2412.19437): latent attention, and after a few dense layers, experts that are
//! chosen by group. The layer that predicts a second token is not read.

use anyhow::Result;
use serde_json::json;

use super::decoder_config::DecoderConfig;
use crate::Decoder;
use crate::config::ModelConfig;
use crate::layers::{DeepseekMlp, LatentAttention, LatentConfig, Rotary};
use crate::weights::Weights;

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "q_lora_rank": 1536, "first_k_dense_replace": 3, "n_shared_experts": 1, "n_group": 8,
        "topk_group": 4, "norm_topk_prob": true, "routed_scaling_factor": 2.5,
    }));
    build(config, weights, DecoderConfig::read(config, 4096)?, "sigmoid")
}

/// Builds any family that has DeepSeek's attention and experts.
pub fn build(
    config: &ModelConfig,
    weights: &Weights,
    decoder: DecoderConfig,
    scoring_func: &str,
) -> Result<Decoder> {
    let (attention, mlp) = (LatentConfig::read(config)?, DeepseekMlp::read(config, scoring_func)?);
    let rotary = Rotary::read(config, attention.qk_rope_head_dim.0, decoder.context)?;
    decoder.build(weights, rotary, |index| {
        let block = weights.at("model.layers").at(index);
        let self_attn = LatentAttention::load(&block.at("self_attn"), attention)?;
        decoder.block(&block, self_attn, mlp.load(&block.at("mlp"), index)?)
    })
}
