//! The registry: one line for each `model_type`.

mod cohere2;
mod decoder_config;
mod deepseek_v2;
mod deepseek_v3;
mod gemma;
mod gemma1;
mod gemma4;
mod glm4;
mod glm4_moe;
mod glm4_moe_lite;
mod gpt_oss;
mod granite;
mod idefics3;
mod lfm2;
mod lfm2_moe;
mod llama;
mod mamba2;
mod ministral3;
mod mistral;
mod mistral3;
mod mixtral;
mod nemotron_h;
mod olmo2;
mod olmo3;
mod phi3;
mod qwen;
mod qwen3_5;
mod qwen3_moe;
mod qwen_vl;
mod smollm3;
mod starcoder2;

use anyhow::{Context, Result};
pub use decoder_config::MAX_LAYERS;

use crate::Decoder;
use crate::config::ModelConfig;
use crate::weights::Weights;

pub type LoadFn = fn(&ModelConfig, &Weights) -> Result<Decoder>;

const FAMILIES: &[(&str, LoadFn)] = &[
    ("cohere2", cohere2::load),
    ("deepseek_v2", deepseek_v2::load),
    ("deepseek_v3", deepseek_v3::load),
    ("gemma", gemma1::load),
    ("gemma2", gemma::load_gemma2),
    ("gemma3", gemma::load_gemma3),
    ("gemma3_text", gemma::load_gemma3),
    ("gemma4", gemma4::load),
    ("gemma4_text", gemma4::load),
    ("glm", glm4::load),
    ("glm4", glm4::load),
    ("glm4_moe", glm4_moe::load),
    ("glm4_moe_lite", glm4_moe_lite::load),
    ("gpt_oss", gpt_oss::load),
    ("granite", granite::load_dense),
    ("granitemoehybrid", granite::load),
    ("idefics3", idefics3::load),
    ("lfm2", lfm2::load),
    ("lfm2_moe", lfm2_moe::load),
    ("llama", llama::load),
    ("mamba2", mamba2::load),
    ("ministral3", ministral3::load),
    ("mistral", mistral::load),
    ("mistral3", mistral3::load),
    ("mixtral", mixtral::load),
    ("nemotron_h", nemotron_h::load),
    ("olmo2", olmo2::load),
    ("olmo3", olmo3::load),
    ("phi3", phi3::load),
    ("qwen2", qwen::load_qwen2),
    ("qwen2_5_vl", qwen_vl::load_qwen2_5_vl),
    ("qwen3", qwen::load_qwen3),
    ("qwen3_5", qwen3_5::load),
    ("qwen3_5_moe", qwen3_5::load),
    ("qwen3_5_moe_text", qwen3_5::load),
    ("qwen3_5_text", qwen3_5::load),
    ("qwen3_moe", qwen3_moe::load),
    ("qwen3_next", qwen3_5::load),
    ("qwen3_vl", qwen_vl::load_qwen3_vl),
    ("qwen3_vl_moe", qwen_vl::load_qwen3_vl_moe),
    ("smollm3", smollm3::load),
    ("starcoder2", starcoder2::load),
];

pub fn find_load_fn(config: &ModelConfig) -> Result<LoadFn> {
    let model_type = config.0["model_type"].as_str().context("config.json has no model_type")?;
    let (_, load_fn) =
        FAMILIES.iter().find(|(name, _)| *name == model_type).with_context(|| {
            let known: Vec<_> = FAMILIES.iter().map(|(name, _)| *name).collect();
            format!(
                "the architecture {model_type:?} is not supported; these are: {}",
                known.join(", ")
            )
        })?;
    Ok(*load_fn)
}

/// Whether the family's activations can pass 65,504, the largest f16. vLLM refuses f16 for these.
pub fn overflows_f16(config: &ModelConfig) -> bool {
    matches!(config.0["model_type"].as_str(), Some("gemma2" | "gemma3" | "gemma3_text" | "glm4"))
}
