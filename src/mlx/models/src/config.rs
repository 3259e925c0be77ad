//! Reads `config.json`, and checks the ranges of its values.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use slabserve_files::read_json;
use slabserve_kernels::{Float, MAX_KEY_DIM, MAX_TAPS};

/// The files in which older tools keep what belongs in `quantization_config`, and their methods.
const QUANTIZATION_FILES: [(&str, &str); 3] = [
    ("quantize_config.json", "gptq"),
    ("quant_config.json", "awq"),
    ("hf_quant_config.json", "modelopt"),
];

pub struct ModelConfig(pub Value);

impl ModelConfig {
    pub fn read(dir: &Path) -> Result<Self> {
        let mut config: Value = read_json(&dir.join("config.json"))?;
        let is_declared = |config: &Value| {
            !config["quantization_config"].is_null() || !config["quantization"].is_null()
        };
        for (file, method) in QUANTIZATION_FILES {
            if config.is_object() && !is_declared(&config) && dir.join(file).exists() {
                let mut fields: Map<String, Value> = read_json(&dir.join(file))?;
                if let Some(Value::Object(inner)) = fields.remove("quantization") {
                    fields = inner;
                }
                fields.entry("quant_method").or_insert(method.into());
                config["quantization_config"] = fields.into();
            }
        }
        Ok(Self(config))
    }

    /// Each part of a model reads the fields that it knows and ignores the rest.
    pub fn parse<Part: DeserializeOwned>(&self) -> Result<Part> {
        serde_path_to_error::deserialize(&self.0).context("config.json is not valid")
    }

    /// Returns a multimodal config's `text_config`, with the outer fields that it lacks.
    pub fn of_text_model(&self) -> Self {
        let mut merged = self.0.clone();
        for (key, value) in self.0["text_config"].as_object().into_iter().flatten() {
            merged[key] = value.clone();
        }
        // The embeddings are tied if either level says so.
        if self.0["tie_word_embeddings"] == true {
            merged["tie_word_embeddings"] = true.into();
        }
        Self(merged)
    }

    pub fn of_vision_model(&self) -> Option<Self> {
        Some(Self(self.0["vision_config"].clone())).filter(|config| config.0.is_object())
    }

    /// Returns a copy in which `key` is `value` if it was absent or null.
    pub fn or(&self, key: &str, value: impl Into<Value>) -> Self {
        let mut filled = self.0.clone();
        if filled[key].is_null() {
            filled[key] = value.into();
        }
        Self(filled)
    }

    /// Returns a copy with `defaults` for absent fields. A null stays, since it can turn something
    /// off.
    pub fn with_defaults(&self, mut defaults: Value) -> Self {
        for (key, value) in self.0.as_object().into_iter().flatten() {
            defaults[key] = value.clone();
        }
        Self(defaults)
    }

    /// Whether the model ends in a classifier. Only one with a single label can rerank.
    pub fn is_classifier(&self) -> Result<bool> {
        let name = self.0["architectures"][0].as_str().unwrap_or_default();
        if !name.ends_with("ForSequenceClassification") {
            return Ok(false);
        }
        let listed = self.0["id2label"].as_object().map(|labels| labels.len() as u64);
        let labels = listed.or(self.0["num_labels"].as_u64()).unwrap_or(2);
        ensure!(labels == 1, "this classifier has {labels} labels, but a reranker has one");
        Ok(true)
    }

    /// The type that the config claims for its weights.
    pub fn float(&self) -> Float {
        let Self(config) = self.of_text_model();
        match config["dtype"].as_str().or(config["torch_dtype"].as_str()) {
            Some("float32") => Float::F32,
            Some("float16") => Float::F16,
            _ => Float::Bf16,
        }
    }
}

/// The value that a norm adds before it takes a square root.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f32")]
pub struct Epsilon(pub f32);

impl TryFrom<f32> for Epsilon {
    type Error = String;

    fn try_from(eps: f32) -> Result<Self, String> {
        (eps.is_finite() && eps >= 0.0)
            .then_some(Self(eps))
            .ok_or(format!("must be 0 or more, not {eps}"))
    }
}

/// A scale, a cap or a divisor.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f32")]
pub struct Positive(pub f32);

impl TryFrom<f32> for Positive {
    type Error = String;

    fn try_from(value: f32) -> Result<Self, String> {
        (value.is_normal() && value > 0.0)
            .then_some(Self(value))
            .ok_or(format!("must be above 0, not {value}"))
    }
}

/// A size or count: at least one, and small enough that products of a few cannot overflow.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "usize")]
pub struct Size<const MIN: usize = 1, const MAX: usize = { 1 << 20 }>(pub usize);

/// The kernel size of a causal convolution.
pub type ConvKernelSize = Size<2, MAX_TAPS>;

/// The length of a recurrent head's keys.
pub type StateSize = Size<1, MAX_KEY_DIM>;

impl<const MIN: usize, const MAX: usize> TryFrom<usize> for Size<MIN, MAX> {
    type Error = String;

    fn try_from(size: usize) -> Result<Self, String> {
        (MIN..=MAX)
            .contains(&size)
            .then_some(Self(size))
            .ok_or(format!("{size} is not in {MIN} to {MAX}"))
    }
}

/// Checks a [`Size`] that is computed from fields. The error quotes `formula`.
pub fn derived_size(size: usize, formula: &str) -> Result<usize> {
    <Size>::try_from(size).map(|size| size.0).map_err(|problem| anyhow!("{formula}: {problem}"))
}

/// The minimum and maximum of Mamba's time step.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "[f64; 2]")]
pub struct TimeStepLimits(pub [f32; 2]);

impl TryFrom<[f64; 2]> for TimeStepLimits {
    type Error = String;

    fn try_from(limits: [f64; 2]) -> Result<Self, String> {
        let [least, most] = limits.map(|limit| (limit as f32).clamp(f32::MIN, f32::MAX));
        (least <= most).then_some(Self([least, most])).ok_or(format!("{least} is above {most}"))
    }
}
