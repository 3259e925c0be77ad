//! Qwen2.5-VL and Qwen3-VL: Qwen2 and Qwen3 with positions in three axes, behind a vision tower.

use anyhow::Result;

use super::llama::Llama;
use super::qwen;
use crate::Model;
use crate::config::Config;
use crate::layers::Sections;
use crate::vision::qwen::{load_qwen2_5, load_qwen3};
use crate::weights::Weights;

pub fn load_qwen2_5_vl(config: &Config, weights: &Weights) -> Result<Model> {
    let text = &config.of_text_model().or("rope_theta", 1e6);
    let decoder = load(qwen::read_qwen2(text)?, text, weights, Sections::in_runs([16, 24, 24]))?;
    decoder.with_tower(load_qwen2_5(config, weights)?)
}

pub fn load_qwen3_vl(config: &Config, weights: &Weights) -> Result<Model> {
    let text = &config.of_text_model().or("rope_theta", 5e5);
    let decoder =
        load(qwen::read_qwen3(text)?, text, weights, Sections::interleaved([24, 20, 20]))?;
    decoder.with_tower(load_qwen3(config, weights, &[8, 16, 24])?)
}

fn load(mut llama: Llama, config: &Config, weights: &Weights, usual: Sections) -> Result<Model> {
    llama.outline.sections = Some(usual.unless_in(config)?);
    llama.outline.find_body(weights);
    llama.build(config, weights)
}
