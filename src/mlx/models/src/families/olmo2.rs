//! OLMo 2 (arXiv 2501.00656): a norm after each branch and none before it, and queries and keys
//! that are normalised across all heads.

use anyhow::Result;
use serde::Deserialize;

use super::decoder_config::DecoderConfig;
use crate::Decoder;
use crate::config::{ModelConfig, Size};
use crate::decoder::Branch;
use crate::layers::{AttentionConfig, Mlp, NoNorm, QkForm, Rotary, SelfAttention};
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    intermediate_size: Size,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let decoder = DecoderConfig::read(&config.or("rms_norm_eps", 1e-5), 2048)?;
    let Fields { intermediate_size: Size(width) } = config.parse()?;
    let mut attention = AttentionConfig::read(config, None)?;
    attention.qk_form = QkForm::Normed { eps: decoder.eps };

    let rotary = Rotary::read(config, attention.spec.head_dim, decoder.context)?;
    decoder.build(weights, rotary, |index| {
        let block = weights.at("model.layers").at(index);
        let branch = |layer, norm| -> Result<_> {
            Ok(Branch { norm: Box::new(NoNorm), layer: decoder.post_normed(&block, norm, layer)? })
        };
        let self_attn = SelfAttention::load(&block.at("self_attn"), &attention, None)?;
        let mlp = Mlp::swiglu(&block.at("mlp"), [decoder.hidden, width])?;
        Ok([
            branch(self_attn, "post_attention_layernorm")?,
            branch(mlp, "post_feedforward_layernorm")?,
        ])
    })
}
