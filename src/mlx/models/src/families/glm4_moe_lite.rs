//! GLM-4.7-Flash: DeepSeek-V3 with other defaults.

use anyhow::Result;
use serde_json::json;

use super::decoder_config::DecoderConfig;
use super::deepseek_v3;
use crate::Decoder;
use crate::config::ModelConfig;
use crate::weights::Weights;

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "rms_norm_eps": 1e-5, "q_lora_rank": 768, "first_k_dense_replace": 1, "n_shared_experts": 1,
        "norm_topk_prob": true, "routed_scaling_factor": 1.8,
    }));
    deepseek_v3::build(config, weights, DecoderConfig::read(config, 202_752)?, "sigmoid")
}
