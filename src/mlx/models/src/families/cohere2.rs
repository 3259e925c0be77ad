//! Cohere 2 (Command R7B, and Command A, arXiv 2504.00698): attention beside the MLP, behind one
//! layer norm. Three layers in four slide, and only those have positions.

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::decoder_config::{DecoderConfig, NormKind};
use crate::Decoder;
use crate::config::{Epsilon, ModelConfig, Positive, Size};
use crate::layers::{
    AttentionConfig, Mlp, ParallelLayers, QkForm, Rotary, SelfAttention, patterned_windows,
};
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    intermediate_size: Size,
    layer_norm_eps: Epsilon,
    logit_scale: Positive,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "layer_norm_eps": 1e-5, "logit_scale": 0.0625, "tie_word_embeddings": true,
    }));
    let (mut decoder, fields): (_, Fields) = (DecoderConfig::read(config, 8192)?, config.parse()?);
    (decoder.norm, decoder.eps) = (NormKind::Layer { biased: false }, fields.layer_norm_eps.0);
    let windows = patterned_windows(config, decoder.layers, 4)?;

    let mut full = AttentionConfig::read(config, None)?;
    let sliding =
        AttentionConfig { qk_form: QkForm::Interleaved, uses_second_rope: true, ..full.clone() };
    let rotary = Rotary::read(config, sliding.spec.head_dim, decoder.context)?;
    full.spec.frequencies = Rotary::none().frequencies.len();

    let mut model = decoder.build(weights, Rotary::none(), |index| {
        let block = weights.at("model.layers").at(index);
        let attention = if windows[index].is_some() { &sliding } else { &full };
        let Size(width) = fields.intermediate_size;
        let both = ParallelLayers([
            SelfAttention::load(&block.at("self_attn"), attention, windows[index])?,
            Mlp::swiglu(&block.at("mlp"), [decoder.hidden, width])?,
        ]);
        Ok([decoder.branch(&block, "input_layernorm", Box::new(both))?])
    })?;
    model.vocabulary.logit_scale = weights.backend.scale(fields.logit_scale.0)?;
    model.with_second_rope(weights.backend, rotary)
}
