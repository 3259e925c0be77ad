//! Qwen3-MoE (arXiv 2505.09388): Qwen3 with a mixture of experts in place of most or all MLPs.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::json;
use slabserve_kernels::Routing;

use super::outline::Outline;
use crate::Model;
use crate::config::{Config, Size};
use crate::layers::{
    AttentionConfig, MixtureConfig, Mlp, Rotary, SelfAttention, SparseLayers, sliding_windows,
};
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    intermediate_size: Option<Size>,
    moe_intermediate_size: Size,
    /// Published checkpoints have the first; transformers 5 writes the second.
    num_experts: Option<Size<0>>,
    num_local_experts: Option<Size<0>>,
    num_experts_per_tok: usize,
    norm_topk_prob: Option<bool>,
    use_sliding_window: Option<bool>,
}

pub fn load(config: &Config, weights: &Weights) -> Result<Model> {
    let config = &config.of_text_model().with_defaults(json!({
        "num_key_value_heads": 4, "num_experts_per_tok": 8,
    }));
    let (mut outline, fields): (_, Fields) = (Outline::read(config, 32_768)?, config.parse()?);
    outline.find_body(weights);
    let mut attention = AttentionConfig::read(config, None)?;
    attention.head_norms = Some((["q_norm", "k_norm"], outline.eps));
    let windows = sliding_windows(config, outline.layers, 0)?;
    let sparse: SparseLayers = config.parse()?;
    let mixture = MixtureConfig {
        hidden: outline.hidden,
        experts: fields.num_experts.or(fields.num_local_experts).map_or(128, |size| size.0),
        width: fields.moe_intermediate_size.0,
        routing: Routing::softmax(fields.num_experts_per_tok, fields.norm_topk_prob == Some(true)),
    };

    let rotary = Rotary::read(config, attention.spec.head_dim, outline.context)?;
    outline.build(weights, rotary, |index| {
        let block = weights.at(&outline.names.layers).at(index);
        let window = windows[index].filter(|_| fields.use_sliding_window == Some(true));
        let self_attn = SelfAttention::load(&block.at("self_attn"), &attention, window)?;
        let mlp = if mixture.experts > 0 && sparse.contains(index) {
            Box::new(mixture.load(&block.at("mlp"))?)
        } else {
            let Size(width) =
                fields.intermediate_size.context("config.json has no intermediate_size")?;
            Mlp::swiglu(&block.at("mlp"), [outline.hidden, width])?
        };
        outline.block(&block, self_attn, mlp)
    })
}
