//! DeepSeek-V3 (arXiv 2412.19437): latent attention, and after a few dense layers, experts that are
//! chosen by group. The layer that predicts a second token is not read.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;
use slabserve_kernels::{Routing, SigmoidScores};

use super::decoder_config::DecoderConfig;
use crate::Decoder;
use crate::config::{ModelConfig, Size, derived_size};
use crate::decoder::Layer;
use crate::layers::{LatentAttention, LatentConfig, Mlp, MoeConfig, Rotary, SparseMoe};
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    intermediate_size: Size,
    moe_intermediate_size: Size,
    first_k_dense_replace: usize,
    moe_layer_freq: Size,
    n_routed_experts: Size,
    n_shared_experts: Option<Size<0>>,
    num_experts_per_tok: usize,
    n_group: Option<Size>,
    topk_group: Option<Size>,
    norm_topk_prob: Option<bool>,
    routed_scaling_factor: f32,
    scoring_func: String,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "q_lora_rank": 1536, "first_k_dense_replace": 3, "moe_layer_freq": 1, "n_shared_experts": 1,
        "n_group": 8, "topk_group": 4, "norm_topk_prob": true, "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid",
    }));
    let (decoder, fields): (_, Fields) = (DecoderConfig::read(config, 4096)?, config.parse()?);
    ensure!(
        fields.scoring_func == "sigmoid",
        "scoring_func {:?} is not supported",
        fields.scoring_func
    );
    let attention = LatentConfig::read(config)?;
    let rotary = Rotary::read(config, attention.qk_rope_head_dim.0, decoder.context)?;
    decoder.build(weights, rotary, |index| {
        let block = weights.at("model.layers").at(index);
        let self_attn = LatentAttention::load(&block.at("self_attn"), attention)?;
        let mlp = if index >= fields.first_k_dense_replace
            && index.is_multiple_of(fields.moe_layer_freq.0)
        {
            fields.load_moe(&block.at("mlp"), decoder.hidden)?
        } else {
            Mlp::swiglu(&block.at("mlp"), [decoder.hidden, fields.intermediate_size.0])?
        };
        decoder.block(&block, self_attn, mlp)
    })
}

impl Fields {
    fn load_moe(&self, weights: &Weights, hidden: usize) -> Result<Box<dyn Layer>> {
        let (experts, width) = (self.n_routed_experts.0, self.moe_intermediate_size.0);
        let scores = SigmoidScores {
            correction: weights.values("gate.e_score_correction_bias", &[experts])?,
            groups: self.n_group.map_or(1, |it| it.0),
            chosen_groups: self.topk_group.map_or(1, |it| it.0),
            scale: self.routed_scaling_factor,
        };
        let renormalises = self.norm_topk_prob == Some(true);
        let routing =
            Routing { chosen: self.num_experts_per_tok, renormalises, sigmoid: Some(scores) };
        let shared = self.n_shared_experts.filter(|count| count.0 > 0).map(|Size(count)| {
            let width = derived_size(count * width, "n_shared_experts * moe_intermediate_size")?;
            Mlp::swiglu(&weights.at("shared_experts"), [hidden, width])
        });
        let routed = MoeConfig { hidden, experts, width, routing }.load(weights)?;
        Ok(Box::new(SparseMoe { shared_expert: shared.transpose()?, ..routed }))
    }
}
