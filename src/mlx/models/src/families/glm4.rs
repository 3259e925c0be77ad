//! GLM-4 (arXiv 2406.12793): half of each head rotates, in pairs of neighbours. From the 0414
//! release on, each branch also ends in a norm.

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::decoder_config::DecoderConfig;
use crate::Decoder;
use crate::config::{ModelConfig, Size};
use crate::layers::{AttentionConfig, Mlp, QkForm, Rotary, SelfAttention};
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    model_type: String,
    intermediate_size: Size,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "rms_norm_eps": 1.5625e-7, "attention_bias": true, "num_key_value_heads": 2,
    }));
    let (decoder, fields): (_, Fields) = (DecoderConfig::read(config, 131_072)?, config.parse()?);
    let mut attention = AttentionConfig::read(config, Some(128))?;
    let rotary = Rotary::read_partial(config, attention.spec.head_dim, 0.5, decoder.context)?;
    attention.spec.frequencies = rotary.frequencies.len();
    (attention.qk_form, attention.o_bias) = (QkForm::Interleaved, false);

    decoder.build(weights, rotary, |index| {
        let block = weights.at("model.layers").at(index);
        let self_attn = SelfAttention::load(&block.at("self_attn"), &attention, None)?;
        let sizes = [decoder.hidden, fields.intermediate_size.0];
        let mlp = Box::new(Mlp::fused(&block.at("mlp"), ["gate_up_proj", "down_proj"], sizes)?);
        if fields.model_type == "glm" {
            return decoder.block(&block, self_attn, mlp);
        }
        Ok([
            decoder.sandwich(&block, ["input_layernorm", "post_self_attn_layernorm"], self_attn)?,
            decoder.sandwich(&block, ["post_attention_layernorm", "post_mlp_layernorm"], mlp)?,
        ])
    })
}
