//! The text model of Mistral Small 3, Ministral 3 and Devstral, which is Mistral or Ministral 3.
//! Their vision encoder is not read.

use anyhow::{Result, bail};

use super::{ministral3, mistral};
use crate::Decoder;
use crate::config::ModelConfig;
use crate::weights::Weights;

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let text = &config.of_text_model().or("tie_word_embeddings", true);
    match config.0["text_config"]["model_type"].as_str().unwrap_or("mistral") {
        "ministral3" => ministral3::load(text, weights),
        "mistral" => {
            let mut llama = mistral::read(text)?;
            llama.decoder.find_text_model(weights);
            llama.build(text, weights)
        }
        other => {
            bail!("the text model is {other:?}, but only mistral and ministral3 are supported here")
        }
    }
}
