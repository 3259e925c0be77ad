//! SmolVLM (arXiv 2504.05299) and Idefics3: Llama behind SigLIP.

use anyhow::{Result, ensure};

use super::llama::Llama;
use crate::Decoder;
use crate::config::ModelConfig;
use crate::vision::siglip;
use crate::weights::Weights;

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let text_type = config.0["text_config"]["model_type"].as_str().unwrap_or("llama");
    ensure!(
        text_type == "llama",
        "the text model is {text_type:?}, but only llama is supported here"
    );
    let text = &config.of_text_model().or("num_attention_heads", 32);
    let mut llama = Llama::read(text, 2048, None)?;
    llama.decoder.find_text_model(weights);
    let tower = siglip::load_idefics3(config, weights, llama.decoder.hidden)?;
    llama.build(text, weights)?.with_tower(tower)
}
