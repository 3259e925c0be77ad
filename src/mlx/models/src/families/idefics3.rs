//! SmolVLM (arXiv 2504.05299) and Idefics3: Llama behind SigLIP.

use anyhow::{Result, ensure};

use super::llama::Llama;
use crate::Model;
use crate::config::Config;
use crate::vision::siglip;
use crate::weights::Weights;

pub fn load(config: &Config, weights: &Weights) -> Result<Model> {
    let decoder = config.0["text_config"]["model_type"].as_str().unwrap_or("llama");
    ensure!(decoder == "llama", "the text model is {decoder:?}, but only llama is supported here");
    let text = &config.of_text_model().or("num_attention_heads", 32);
    let mut llama = Llama::read(text, 2048, None)?;
    llama.outline.find_body(weights);
    let tower = siglip::load(config, weights, llama.outline.hidden)?;
    llama.build(text, weights)?.with_tower(tower)
}
