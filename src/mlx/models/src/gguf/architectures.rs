//! One entry for each `general.architecture`: the family that runs it, and how its settings, names
//! and tensors differ from Llama's.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use slabserve_files::gguf::Metadata;

use super::keys::{Config, Keys, fields};
use super::name_tables::*;
use super::settings::*;

pub struct Architecture {
    pub name: &'static str,
    model_type: &'static str,
    /// Returns the fields beyond the common ones, which may include another `model_type`.
    settings: fn(&Keys) -> Result<Value>,
    /// These outrank the usual names.
    pub names: Names,
    pub converted: &'static [Converted],
}

/// What the converter has done to an architecture's tensors.
#[derive(PartialEq)]
pub enum Converted {
    /// It has reordered the rows of queries and keys, so that neighbours rotate together.
    PairedRows,
    /// It has added the one that the family adds to each norm's weight.
    NormsPlusOne,
    /// It has reordered Gated DeltaNet's value heads.
    TiledHeads,
    /// It has left `attn_qkv` as the family reads it.
    KeepsQkvFused,
}

use Converted::*;

const fn entry(
    name: &'static str,
    model_type: &'static str,
    settings: fn(&Keys) -> Result<Value>,
    names: Names,
    converted: &'static [Converted],
) -> Architecture {
    Architecture { name, model_type, settings, names, converted }
}

const ARCHITECTURES: &[Architecture] = &[
    entry("cohere2", "cohere2", cohere2, &[], &[]),
    entry("deepseek2", "deepseek_v3", deepseek, DEEPSEEK, &[]),
    entry("gemma", "gemma", nothing, &[], &[NormsPlusOne]),
    entry("gemma2", "gemma2", gemma2, GEMMA, &[NormsPlusOne]),
    entry("gemma3", "gemma3_text", gemma3, GEMMA, &[NormsPlusOne]),
    entry("gemma4", "gemma4_text", gemma4, GEMMA, &[]),
    entry("glm4", "glm4", glm4, GLM4, &[]),
    entry("glm4moe", "glm4_moe", glm4_moe, &[], &[]),
    entry("gpt-oss", "gpt_oss", gpt_oss, GPT_OSS, &[]),
    entry("granite", "granite", granite, GRANITE, &[PairedRows]),
    entry("granitehybrid", "granitemoehybrid", granite, GRANITE, &[PairedRows]),
    entry("granitemoe", "granitemoehybrid", granite, GRANITE, &[PairedRows]),
    entry("lfm2", "lfm2", lfm2, LFM2, &[]),
    entry("lfm2moe", "lfm2_moe", lfm2, LFM2, &[]),
    entry("llama", "llama", llama, &[], &[PairedRows]),
    entry("mamba2", "mamba2", mamba2, MIXERS, &[]),
    entry("mistral3", "llama", mistral3, &[], &[PairedRows]),
    entry("nemotron_h", "nemotron_h", nemotron_h, MIXERS, &[PairedRows]),
    entry("nemotron_h_moe", "nemotron_h", nemotron_h, MIXERS, &[PairedRows]),
    entry("olmo2", "olmo2", olmo2, &[], &[]),
    entry("phi3", "phi3", phi3, PHI3, &[KeepsQkvFused]),
    entry("qwen2", "qwen2", nothing, &[], &[]),
    entry("qwen2vl", "qwen2", nothing, &[], &[]),
    entry("qwen3", "qwen3", nothing, &[], &[]),
    entry("qwen35", "qwen3_5_text", qwen3_5, QWEN3_5, &[NormsPlusOne, TiledHeads]),
    entry("qwen35moe", "qwen3_5_moe_text", qwen3_5, QWEN3_5, &[NormsPlusOne, TiledHeads]),
    entry("qwen3moe", "qwen3_moe", qwen3_moe, &[], &[]),
    entry("qwen3next", "qwen3_next", qwen3_5, QWEN3_5, &[NormsPlusOne]),
    entry("qwen3vl", "qwen3", nothing, &[], &[]),
    entry("qwen3vlmoe", "qwen3_moe", qwen3_moe, &[], &[]),
    entry("smollm3", "smollm3", smollm3, &[], &[PairedRows]),
    entry("starcoder2", "starcoder2", starcoder2, STARCODER2, &[]),
];

impl Architecture {
    pub fn of(metadata: &Metadata) -> Result<&'static Self> {
        let name: String = metadata.require("general.architecture")?;
        let kind = metadata.get("general.type")?.unwrap_or(String::from("model"));
        ensure!(
            kind == "model" && name != "clip",
            "it is no model, but a {kind:?} file of the architecture {name:?}; give the model's file"
        );
        ensure!(
            !metadata.has("prism.hadamard.version"),
            "its weights need a Hadamard transform, which is not supported; a Q4_K_M file would work"
        );
        ensure!(
            metadata.get(&format!("{name}.attention.causal"))? != Some(false),
            "its attention is not causal, which is not supported in GGUF; use its safetensors"
        );
        ARCHITECTURES.iter().find(|it| it.name == name).with_context(|| {
            let known = Vec::from_iter(ARCHITECTURES.iter().map(|it| it.name)).join(", ");
            format!("the GGUF architecture {name:?} is not supported; these are: {known}")
        })
    }

    pub fn config(&self, keys: &Keys) -> Result<Config> {
        let mut config = keys.common_config()?;
        config.insert("model_type".into(), self.model_type.into());
        config.extend(fields((self.settings)(keys)?));
        // In these two fields an absence would mean a family's default, and null means none.
        for field in ["sliding_window", "q_lora_rank"] {
            config.entry(field).or_insert(Value::Null);
        }
        Ok(config)
    }
}
