//! Mixtral (arXiv 2401.04088): Mistral with a mixture of experts in place of each MLP.

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;
use slabserve_kernels::Routing;

use super::decoder_config::DecoderConfig;
use crate::Decoder;
use crate::config::{ModelConfig, Size};
use crate::layers::{AttentionConfig, MoeConfig, Rotary, SelfAttention, sliding_windows};
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    intermediate_size: Size,
    num_local_experts: Size,
    num_experts_per_tok: usize,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": null, "num_key_value_heads": 8,
        "num_local_experts": 8, "num_experts_per_tok": 2,
    }));
    let (decoder, fields): (_, Fields) = (DecoderConfig::read(config, 131_072)?, config.parse()?);
    let attention = AttentionConfig::read(config, None)?;
    let windows = sliding_windows(config, decoder.layers, 0)?;
    let moe = MoeConfig {
        hidden: decoder.hidden,
        experts: fields.num_local_experts.0,
        width: fields.intermediate_size.0,
        routing: Routing::softmax(fields.num_experts_per_tok, true),
    };

    let rotary = Rotary::read(config, attention.spec.head_dim, decoder.context)?;
    decoder.build(weights, rotary, |index| {
        let block = weights.at("model.layers").at(index);
        let self_attn = SelfAttention::load(&block.at("self_attn"), &attention, windows[index])?;
        // transformers 5 calls this module `mlp`.
        let name = if block.has_under("mlp") { "mlp" } else { "block_sparse_moe" };
        decoder.block(&block, self_attn, Box::new(moe.load(&block.at(name))?))
    })
}
