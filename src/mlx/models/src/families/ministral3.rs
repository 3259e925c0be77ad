//! Ministral 3: Mistral with queries that grow with their position, as Llama 4's do.

use std::num::NonZeroU32;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;
use slabserve_kernels::QueryScale;

use super::mistral;
use crate::Decoder;
use crate::config::ModelConfig;
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    rope_parameters: Scaling,
}

#[derive(Deserialize)]
struct Scaling {
    llama_4_scaling_beta: Option<f32>,
    original_max_position_embeddings: Option<NonZeroU32>,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "rms_norm_eps": 1e-5, "head_dim": 128, "num_key_value_heads": 8, "sliding_window": null,
        "max_position_embeddings": 262_144, "rope_theta": 1e6,
    }));
    let usual_rope = json!({
        "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1,
        "original_max_position_embeddings": 16_384, "llama_4_scaling_beta": 0.1,
    });
    let older_rope = config.0.get("rope_scaling").filter(|it| !it.is_null()).cloned();
    let config = &config.or("rope_parameters", older_rope.unwrap_or(usual_rope));
    let mut llama = mistral::read(config)?;
    llama.attention.query_scale = config.parse::<Fields>()?.rope_parameters.query_scale()?;
    llama.decoder.find_text_model(weights);
    llama.build(config, weights)
}

impl Scaling {
    fn query_scale(self) -> Result<Option<QueryScale>> {
        let Some(beta) = self.llama_4_scaling_beta else { return Ok(None) };
        ensure!(beta.is_finite(), "llama_4_scaling_beta is {beta}");
        let period = self
            .original_max_position_embeddings
            .context("llama_4_scaling_beta needs original_max_position_embeddings beside it")?;
        Ok(Some(QueryScale { beta, period: period.get() }))
    }
}
