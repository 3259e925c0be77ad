//! Phi-3 (arXiv 2404.14219) and Phi-4: Llama with fused projections. Under LongRoPE
//! (arXiv 2402.13753), a sequence takes other frequencies once it outgrows the first training.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;
use slabserve_kernels::ByLength;

use super::decoder_config::DecoderConfig;
use crate::Decoder;
use crate::config::{ModelConfig, Positive, Size};
use crate::layers::{AttentionConfig, Mlp, Rotary, SelfAttention, sliding_windows};
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    intermediate_size: Size,
    original_max_position_embeddings: Size<2>,
}

#[derive(Deserialize)]
struct LongRope {
    short_factor: Vec<Positive>,
    long_factor: Vec<Positive>,
    factor: Option<Positive>,
    attention_factor: Option<Positive>,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let mut config = config.with_defaults(json!({
        "rms_norm_eps": 1e-5, "sliding_window": null, "original_max_position_embeddings": 4096,
    }));
    let long_rope = take_long_rope(&mut config)?;
    let (decoder, fields): (_, Fields) = (DecoderConfig::read(&config, 4096)?, config.parse()?);
    let windows = sliding_windows(&config, decoder.layers, 0)?;
    let mut attention = AttentionConfig::read(&config, None)?;
    let rotary = Rotary::read_partial(&config, attention.spec.head_dim, 1.0, decoder.context)?;
    attention.spec.frequencies = rotary.frequencies.len();
    attention.fused_name = Some("qkv_proj");

    let mut model = decoder.build(weights, rotary.clone(), |index| {
        let block = weights.at("model.layers").at(index);
        // Long-context checkpoints state a window that no sequence reaches.
        let window = windows[index].filter(|&window| window <= decoder.context);
        let self_attn = SelfAttention::load(&block.at("self_attn"), &attention, window)?;
        let sizes = [decoder.hidden, fields.intermediate_size.0];
        let mlp = Mlp::fused(&block.at("mlp"), ["gate_up_proj", "down_proj"], sizes)?;
        decoder.block(&block, self_attn, Box::new(mlp))
    })?;

    if let Some(LongRope { short_factor, long_factor, factor, attention_factor }) = long_rope {
        let Size(trained) = fields.original_max_position_embeddings;
        let stretch = factor.map_or(decoder.context as f32 / trained as f32, |factor| factor.0);
        let default_gain = (1.0 + stretch.max(1.0).ln() / (trained as f32).ln()).sqrt();
        let rope = |factors: Vec<Positive>, name| {
            let (plain, given) = (&rotary.frequencies, factors.len());
            ensure!(given == plain.len(), "{name} has {given} entries, not {}", plain.len());
            let scaled = plain.iter().zip(factors).map(|(plain, factor)| plain / factor.0);
            weights.backend.rope(scaled.collect(), attention_factor.map_or(default_gain, |it| it.0))
        };
        let (short, long) =
            (rope(short_factor, "short_factor")?, rope(long_factor, "long_factor")?);
        model.rope = Box::new(ByLength { short, long });
        model.short_context = Some(trained);
    }
    Ok(model)
}

/// Takes the LongRoPE settings out of the config, which then gives plain frequencies.
fn take_long_rope(ModelConfig(config): &mut ModelConfig) -> Result<Option<LongRope>> {
    let is_older = config["rope_scaling"].as_object().is_some_and(|scaling| !scaling.is_empty());
    let rope = &mut config[if is_older { "rope_scaling" } else { "rope_parameters" }];
    // The first checkpoints called LongRoPE `su` or `yarn`.
    let kind = rope["rope_type"].as_str().or(rope["type"].as_str());
    if !matches!(kind, Some("longrope" | "su" | "yarn")) {
        return Ok(None);
    }
    rope["rope_type"] = "default".into();
    ModelConfig(rope.clone()).parse().map(Some)
}
