//! Qwen2.5-VL and Qwen3-VL: Qwen2 and Qwen3, dense or with experts, with positions in three axes
//! and a vision encoder.

use anyhow::Result;
use serde_json::json;

use super::llama::Llama;
use super::{qwen, qwen3_moe};
use crate::Decoder;
use crate::config::ModelConfig;
use crate::layers::MropeSections;
use crate::vision::qwen::{load_qwen2_5, load_qwen3};
use crate::weights::Weights;

pub fn load_qwen2_5_vl(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let text = &config.of_text_model().or("rope_theta", 1e6);
    let model = load(qwen::read_qwen2(text)?, text, weights, MropeSections::chunked([16, 24, 24]))?;
    model.with_tower(load_qwen2_5(config, weights)?)
}

pub fn load_qwen3_vl(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let text = &config.of_text_model().or("rope_theta", 5e5);
    let model =
        load(qwen::read_qwen3(text)?, text, weights, MropeSections::interleaved([24, 20, 20]))?;
    model.with_tower(load_qwen3(config, weights, &[8, 16, 24])?)
}

pub fn load_qwen3_vl_moe(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let mut text = config.of_text_model().with_defaults(json!({
        "rope_theta": 5e5, "num_key_value_heads": 16, "num_experts_per_tok": 4,
    }));
    // The shares are renormalised whatever the config says.
    text.0["norm_topk_prob"] = true.into();
    let sections = MropeSections::interleaved([24, 20, 20]).overridden_by(&text)?;
    let model = qwen3_moe::build(&text, weights, Some(sections))?;
    model.with_tower(load_qwen3(config, weights, &[8, 16, 24])?)
}

fn load(
    mut llama: Llama,
    config: &ModelConfig,
    weights: &Weights,
    default: MropeSections,
) -> Result<Decoder> {
    llama.decoder.sections = Some(default.overridden_by(config)?);
    llama.decoder.find_text_model(weights);
    llama.build(config, weights)
}
