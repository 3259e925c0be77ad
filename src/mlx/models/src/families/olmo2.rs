//! OLMo 2 (arXiv 2501.00656): a norm after each branch and none before it, and queries and keys
//! that are normalised across all heads.

use anyhow::Result;
use serde::Deserialize;

use super::llama::Llama;
use crate::Decoder;
use crate::config::{ModelConfig, Size};
use crate::layers::{AttentionConfig, Mlp, QkForm, Rotary, SelfAttention};
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    intermediate_size: Size,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let llama = read(config)?;
    let rotary = Rotary::read(config, llama.attention.spec.head_dim, llama.decoder.context)?;
    build(config, weights, llama, rotary)
}

pub fn read(config: &ModelConfig) -> Result<Llama> {
    let mut llama = Llama::read(&config.or("rms_norm_eps", 1e-5), 2048, None)?;
    llama.attention.qk_form = QkForm::Normed { eps: llama.decoder.eps };
    Ok(llama)
}

pub fn build(
    config: &ModelConfig,
    weights: &Weights,
    Llama { decoder, attention, windows }: Llama,
    rotary: Rotary,
) -> Result<Decoder> {
    let Fields { intermediate_size: Size(width) } = config.parse()?;
    decoder.build(weights, rotary, |index| {
        let (block, window) = (weights.at("model.layers").at(index), windows[index]);
        let attention = AttentionConfig { uses_second_rope: window.is_some(), ..attention.clone() };
        let self_attn = SelfAttention::load(&block.at("self_attn"), &attention, window)?;
        let mlp = Mlp::swiglu(&block.at("mlp"), [decoder.hidden, width])?;
        Ok([
            decoder.post_normed(&block, "post_attention_layernorm", self_attn)?,
            decoder.post_normed(&block, "post_feedforward_layernorm", mlp)?,
        ])
    })
}
