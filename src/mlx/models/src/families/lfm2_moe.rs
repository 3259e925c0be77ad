//! LFM2 with experts: after a few dense layers, experts that are scored by sigmoids.

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;
use slabserve_kernels::{Routing, Scoring};

use super::lfm2;
use crate::Decoder;
use crate::config::{ModelConfig, Size};
use crate::layers::MoeConfig;
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    /// Unlike in LFM2, this is the width itself.
    intermediate_size: Size,
    moe_intermediate_size: Size,
    num_dense_layers: usize,
    num_experts: Size,
    num_experts_per_tok: usize,
    use_expert_bias: bool,
    norm_topk_prob: bool,
    routed_scaling_factor: f32,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "num_key_value_heads": 8, "num_dense_layers": 2, "num_experts": 32,
        "num_experts_per_tok": 4, "use_expert_bias": true, "norm_topk_prob": true,
        "routed_scaling_factor": 1,
    }));
    let fields: Fields = config.parse()?;
    lfm2::build(config, weights, |index, mlp, hidden| {
        if index < fields.num_dense_layers {
            return lfm2::load_mlp(mlp, [hidden, fields.intermediate_size.0]);
        }
        let (Size(experts), Size(width)) = (fields.num_experts, fields.moe_intermediate_size);
        let bias = fields.use_expert_bias.then(|| mlp.values("expert_bias", &[experts]));
        let scoring = Scoring::Sigmoid { correction: bias.unwrap_or(Ok(vec![0.0; experts]))? };
        let routing = Routing {
            eps: 1e-6,
            scales: Some(vec![fields.routed_scaling_factor; experts]),
            ..Routing::new(scoring, fields.num_experts_per_tok, fields.norm_topk_prob)
        };
        Ok(Box::new(MoeConfig { hidden, experts, width, routing }.load(mlp)?))
    })
}
