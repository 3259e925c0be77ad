//! StarCoder2 (arXiv 2402.19173): layer norms, biases, a plain MLP and a sliding window.

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::decoder_config::{DecoderConfig, NormKind};
use crate::Decoder;
use crate::config::{Epsilon, ModelConfig, Size};
use crate::layers::{AttentionConfig, Mlp, Rotary, SelfAttention, activation_fn, sliding_windows};
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    intermediate_size: Size,
    hidden_act: String,
    norm_epsilon: Epsilon,
    use_bias: bool,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "hidden_act": "gelu_pytorch_tanh", "norm_epsilon": 1e-5, "use_bias": true,
        "num_key_value_heads": 2, "sliding_window": null, "tie_word_embeddings": true,
    }));
    let Fields { intermediate_size: Size(width), hidden_act, norm_epsilon, use_bias } =
        config.parse()?;
    let mut decoder = DecoderConfig::of_any_activation(config, 4096)?;
    (decoder.norm, decoder.eps) = (NormKind::Layer { biased: true }, norm_epsilon.0);
    let (function, windows) =
        (activation_fn(&hidden_act)?, sliding_windows(config, decoder.layers, 0)?);
    let mut attention = AttentionConfig::read(config, None)?;
    (attention.qkv_bias, attention.o_bias) = (use_bias, use_bias);

    let rotary = Rotary::read(config, attention.spec.head_dim, decoder.context)?;
    decoder.build(weights, rotary, |index| {
        let block = weights.at("model.layers").at(index);
        let self_attn = SelfAttention::load(&block.at("self_attn"), &attention, windows[index])?;
        let sizes = [decoder.hidden, width, decoder.hidden];
        let mlp = Mlp::plain(&block.at("mlp"), ["c_fc", "c_proj"], sizes, function, use_bias)?;
        decoder.block(&block, self_attn, Box::new(mlp))
    })
}
