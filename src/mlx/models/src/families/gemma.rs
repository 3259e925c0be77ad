//! Gemma 2 (arXiv 2408.00118) and Gemma 3 (arXiv 2503.19786): a norm before and after each branch,
//! and a sliding window in most layers.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;
use slabserve_kernels::{Activation, Backend};

use super::decoder_config::DecoderConfig;
use crate::Decoder;
use crate::config::{ModelConfig, Positive, Size};
use crate::layers::{
    AttentionConfig, Mlp, Rotary, SelfAttention, activation_fn, patterned_windows,
};
use crate::vision::siglip;
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    intermediate_size: Size,
    hidden_activation: Option<String>,
    query_pre_attn_scalar: Positive,
    attn_logit_softcapping: Option<Positive>,
    final_logit_softcapping: Option<Positive>,
    use_bidirectional_attention: Option<bool>,
}

/// Gemma 2 caps its scores and logits, and every other layer has a sliding window.
pub fn load_gemma2(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let config = &with_shared_defaults(config).with_defaults(json!({
        "vocab_size": 256_000, "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
    }));
    let (decoder, fields): (_, Fields) =
        (DecoderConfig::of_any_activation(config, 8192)?, config.parse()?);
    let mut attention = AttentionConfig::read(config, None)?;
    attention.spec.softcap = fields.attn_logit_softcapping.map(|cap| cap.0);
    let rotary = Rotary::read(config, attention.spec.head_dim, decoder.context)?;
    build(config, weights, decoder, attention, rotary, 2)
}

/// Gemma 3 normalises its heads. Five layers in six slide, and have frequencies of their own.
pub fn load_gemma3(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let config = &with_shared_defaults(&config.of_text_model()).with_defaults(json!({
        "vocab_size": 262_208, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
    }));
    let decoder = DecoderConfig::of_any_activation(config, 131_072)?;
    let mut attention = AttentionConfig::read(config, None)?;
    attention.head_norms = Some((["q_norm", "k_norm"], decoder.eps));

    let (head_dim, context, hidden) = (attention.spec.head_dim, decoder.context, decoder.hidden);
    let full = Rotary::read_full(config, head_dim, context)?;
    let sliding = Rotary::read_sliding(config, "rope_local_base_freq", head_dim, context)?;
    build(config, weights, decoder, attention, full, 6)?
        .with_second_rope(weights.backend, sliding)?
        .with_tower(siglip::load_gemma3(config, weights, hidden)?)
}

/// The multimodal checkpoints leave out every field that has its usual value.
fn with_shared_defaults(config: &ModelConfig) -> ModelConfig {
    config.with_defaults(json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "query_pre_attn_scalar": 256, "tie_word_embeddings": true,
    }))
}

fn build(
    config: &ModelConfig,
    weights: &Weights,
    mut decoder: DecoderConfig,
    mut attention: AttentionConfig,
    rotary: Rotary,
    default_pattern: usize,
) -> Result<Decoder> {
    let fields: Fields = config.parse()?;
    ensure!(
        fields.use_bidirectional_attention != Some(true),
        "use_bidirectional_attention is for EmbeddingGemma, which is not supported"
    );
    let function =
        activation_fn(fields.hidden_activation.as_deref().unwrap_or("gelu_pytorch_tanh"))?;
    let windows = patterned_windows(config, decoder.layers, default_pattern)?;
    attention.spec.scale = fields.query_pre_attn_scalar.0.sqrt().recip();
    decoder.find_text_model(weights);
    let mut weights = weights.clone();
    weights.norm_offset = 1.0;

    let model = decoder.build(&weights, rotary, |index| {
        let (block, window) = (weights.at(&decoder.names.layers).at(index), windows[index]);
        let attention = AttentionConfig { uses_second_rope: window.is_some(), ..attention.clone() };
        let self_attn = SelfAttention::load(&block.at("self_attn"), &attention, window)?;
        let sizes = [decoder.hidden, fields.intermediate_size.0];
        let mlp = Mlp::gated(&block.at("mlp"), Mlp::GATED_NAMES, sizes, function, false)?;
        Ok([
            decoder.sandwich(&block, ["input_layernorm", "post_attention_layernorm"], self_attn)?,
            decoder.sandwich(
                &block,
                ["pre_feedforward_layernorm", "post_feedforward_layernorm"],
                Box::new(mlp),
            )?,
        ])
    })?;
    scale_vocabulary(model, weights.backend, fields.final_logit_softcapping)
}

/// Scales the embedding by the root of its width, and caps the logits.
pub fn scale_vocabulary(
    mut model: Decoder,
    backend: &Backend,
    cap: Option<Positive>,
) -> Result<Decoder> {
    let vocabulary = &mut model.vocabulary;
    vocabulary.embedding_scale = backend.scale((vocabulary.hidden as f32).sqrt())?;
    if let Some(Positive(cap)) = cap {
        vocabulary.logit_cap = Some(backend.activation(Activation::Capped(cap), vocabulary.size)?);
    }
    Ok(model)
}
