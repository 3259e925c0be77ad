//! Qwen3-MoE (arXiv 2505.09388): Qwen3 with a mixture of experts in place of most or all MLPs.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::json;
use slabserve_kernels::Routing;

use super::decoder_config::DecoderConfig;
use crate::Decoder;
use crate::config::{ModelConfig, Size};
use crate::layers::{
    AttentionConfig, Mlp, MoeConfig, MropeSections, Rotary, SelfAttention, SparseLayers,
    sliding_windows,
};
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    intermediate_size: Option<Size>,
    moe_intermediate_size: Size,
    /// Published checkpoints have `num_experts`, and transformers 5 writes `num_local_experts`.
    num_experts: Option<Size<0>>,
    num_local_experts: Option<Size<0>>,
    num_experts_per_tok: usize,
    norm_topk_prob: Option<bool>,
    use_sliding_window: Option<bool>,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let config = &config.of_text_model().with_defaults(json!({
        "num_key_value_heads": 4, "num_experts_per_tok": 8,
    }));
    build(config, weights, None)
}

pub fn build(
    config: &ModelConfig,
    weights: &Weights,
    sections: Option<MropeSections>,
) -> Result<Decoder> {
    let (mut decoder, fields): (_, Fields) =
        (DecoderConfig::read(config, 32_768)?, config.parse()?);
    decoder.find_text_model(weights);
    decoder.sections = sections;
    let mut attention = AttentionConfig::read(config, None)?;
    attention.head_norms = Some((["q_norm", "k_norm"], decoder.eps));
    let windows = sliding_windows(config, decoder.layers, 0)?;
    let sparse: SparseLayers = config.parse()?;
    let moe = MoeConfig {
        hidden: decoder.hidden,
        experts: fields.num_experts.or(fields.num_local_experts).map_or(128, |size| size.0),
        width: fields.moe_intermediate_size.0,
        routing: Routing::softmax(fields.num_experts_per_tok, fields.norm_topk_prob == Some(true)),
    };

    let rotary = Rotary::read(config, attention.spec.head_dim, decoder.context)?;
    decoder.build(weights, rotary, |index| {
        let block = weights.at(&decoder.names.layers).at(index);
        let window = windows[index].filter(|_| fields.use_sliding_window == Some(true));
        let self_attn = SelfAttention::load(&block.at("self_attn"), &attention, window)?;
        let mlp = if moe.experts > 0 && sparse.contains(index) {
            Box::new(moe.load(&block.at("mlp"))?)
        } else {
            let Size(width) =
                fields.intermediate_size.context("config.json has no intermediate_size")?;
            Mlp::swiglu(&block.at("mlp"), [decoder.hidden, width])?
        };
        decoder.block(&block, self_attn, mlp)
    })
}
