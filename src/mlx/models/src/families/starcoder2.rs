//! StarCoder2 (arXiv 2402.19173): layer norms, biases, a plain MLP and a sliding window.

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::outline::{NormKind, Outline};
use crate::Model;
use crate::config::{Config, Epsilon, Size};
use crate::layers::{AttentionConfig, Mlp, Rotary, SelfAttention, curve_named, sliding_windows};
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    intermediate_size: Size,
    hidden_act: String,
    norm_epsilon: Epsilon,
    use_bias: bool,
}

pub fn load(config: &Config, weights: &Weights) -> Result<Model> {
    let config = &config.with_defaults(json!({
        "hidden_act": "gelu_pytorch_tanh", "norm_epsilon": 1e-5, "use_bias": true,
        "num_key_value_heads": 2, "sliding_window": null, "tie_word_embeddings": true,
    }));
    let Fields { intermediate_size: Size(width), hidden_act, norm_epsilon, use_bias } =
        config.parse()?;
    let mut outline = Outline::of_any_activation(config, 4096)?;
    (outline.norm, outline.eps) = (NormKind::Layer { biased: true }, norm_epsilon.0);
    let (curve, windows) = (curve_named(&hidden_act)?, sliding_windows(config, outline.layers, 0)?);
    let mut attention = AttentionConfig::read(config, None)?;
    (attention.qkv_bias, attention.o_bias) = (use_bias, use_bias);

    let rotary = Rotary::read(config, attention.spec.head_dim, outline.context)?;
    outline.build(weights, rotary, |index| {
        let block = weights.at("model.layers").at(index);
        let self_attn = SelfAttention::load(&block.at("self_attn"), &attention, windows[index])?;
        let sizes = [outline.hidden, width, outline.hidden];
        let mlp = Mlp::plain(&block.at("mlp"), ["c_fc", "c_proj"], sizes, curve, use_bias)?;
        outline.block(&block, self_attn, Box::new(mlp))
    })
}
