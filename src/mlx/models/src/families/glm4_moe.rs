//! GLM-4.5 to 4.7 (arXiv 2508.06471): DeepSeek-V3's experts behind ordinary attention. Half of each
//! head rotates, and unlike in GLM-4, its pairs are not neighbours. The layer that predicts a second
//! token is not read.

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::decoder_config::DecoderConfig;
use crate::Decoder;
use crate::config::ModelConfig;
use crate::layers::{AttentionConfig, DeepseekMlp, Rotary, SelfAttention};
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    use_qk_norm: Option<bool>,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "rms_norm_eps": 1e-5, "num_key_value_heads": 8, "first_k_dense_replace": 1,
        "n_shared_experts": 1, "norm_topk_prob": true, "routed_scaling_factor": 1,
    }));
    let (decoder, fields): (_, Fields) = (DecoderConfig::read(config, 131_072)?, config.parse()?);
    let mut attention = AttentionConfig::read(config, None)?;
    let rotary = Rotary::read_partial(config, attention.spec.head_dim, 0.5, decoder.context)?;
    (attention.spec.frequencies, attention.o_bias) = (rotary.frequencies.len(), false);
    if fields.use_qk_norm == Some(true) {
        attention.head_norms = Some((["q_norm", "k_norm"], decoder.eps));
    }
    let mlp = DeepseekMlp::read(config, "sigmoid")?;

    decoder.build(weights, rotary, |index| {
        let block = weights.at("model.layers").at(index);
        let self_attn = SelfAttention::load(&block.at("self_attn"), &attention, None)?;
        decoder.block(&block, self_attn, mlp.load(&block.at("mlp"), index)?)
    })
}
