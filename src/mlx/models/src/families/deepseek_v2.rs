//! DeepSeek-V2 (arXiv 2405.04434): DeepSeek-V3 with experts that are scored by a softmax.

use anyhow::{Result, ensure};
use serde_json::json;

use super::decoder_config::DecoderConfig;
use super::deepseek_v3;
use crate::Decoder;
use crate::config::ModelConfig;
use crate::weights::Weights;

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    // transformers ignores this field, and DeepSeek's own code does not.
    ensure!(
        config.0["norm_topk_prob"] != true,
        "norm_topk_prob is not supported in deepseek_v2, since its implementations disagree on it"
    );
    let config = &config.with_defaults(json!({
        "q_lora_rank": 1536, "first_k_dense_replace": 0, "n_shared_experts": 2,
        "routed_scaling_factor": 1,
    }));
    deepseek_v3::build(config, weights, DecoderConfig::read(config, 2048)?, "softmax")
}
