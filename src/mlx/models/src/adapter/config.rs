//! Reads `adapter_config.json`, and knows how PEFT's files differ from mlx-lm's.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use slabserve_files::read_json;
use slabserve_kernels::Tensor;

/// If set, each of these makes an adapter more than two matrices for each projection.
const UNSUPPORTED: [&str; 13] = [
    "alora_invocation_tokens",
    "arrow_config",
    "bias",
    "fan_in_fan_out",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
];

/// Other values of `init_lora_weights` may also rewrite the model's own weights.
const PLAIN_INITS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

pub enum AdapterConfig {
    Peft { ranks: ByModule<usize>, alphas: ByModule<f32>, is_rank_stabilised: bool },
    Mlx(MlxParameters),
}

/// The first pattern that matches a module's name gives its value.
pub struct ByModule<Number> {
    patterns: Vec<(Regex, Number)>,
    default: Number,
}

#[derive(Deserialize)]
struct PeftFields {
    r: Option<usize>,
    lora_alpha: Option<f32>,
    use_rslora: Option<bool>,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
struct MlxFields {
    lora_parameters: MlxParameters,
}

#[derive(Deserialize)]
pub struct MlxParameters {
    rank: usize,
    scale: f32,
}

impl AdapterConfig {
    pub fn read(dir: &Path) -> Result<Self> {
        let config: Value = read_json(&dir.join("adapter_config.json"))?;
        for (key, plain) in [("peft_type", "LORA"), ("fine_tune_type", "lora")] {
            let kind = &config[key];
            ensure!(kind.is_null() || kind == plain, "{key} is {kind}, and only LoRA is supported");
        }
        if let Some(key) = UNSUPPORTED.into_iter().find(|key| is_set(&config[key])) {
            bail!("{key} is {}, which is not supported; merge it into the model", config[key]);
        }
        if let Some(start) = config["init_lora_weights"].as_str() {
            ensure!(
                PLAIN_INITS.contains(&&*start.to_lowercase()),
                "init_lora_weights is {start:?}, which changes the model's own weights; \
                 have PEFT convert it to plain LoRA"
            );
        }
        if !config["lora_parameters"].is_null() {
            return Ok(Self::Mlx(parse::<MlxFields>(&config)?.lora_parameters));
        }
        ensure!(
            !config["peft_type"].is_null(),
            "adapter_config.json has neither PEFT's peft_type nor mlx-lm's lora_parameters"
        );
        let PeftFields { r, lora_alpha, use_rslora, rank_pattern, alpha_pattern } = parse(&config)?;
        Ok(Self::Peft {
            ranks: ByModule::new(rank_pattern, r.unwrap_or(8)).context("bad rank_pattern")?,
            alphas: ByModule::new(alpha_pattern, lora_alpha.unwrap_or(8.0))
                .context("bad alpha_pattern")?,
            is_rank_stabilised: use_rslora == Some(true),
        })
    }

    /// Returns the weights file, the prefix of a module's name, and its suffixes: those of the two
    /// matrices, then that of a copy of the model's weight.
    pub fn layout(&self) -> (&'static str, &'static str, &'static [&'static str]) {
        match self {
            Self::Peft { .. } => (
                "adapter_model.safetensors",
                "base_model.model.",
                &[".lora_A.weight", ".lora_B.weight", ".base_layer.weight"],
            ),
            Self::Mlx(_) => ("adapters.safetensors", "", &[".lora_a", ".lora_b"]),
        }
    }

    /// Transposes a matrix if it is stored with its inputs first, as mlx-lm stores it.
    pub fn outputs_first(&self, factor: Tensor) -> Result<Tensor> {
        let (Self::Mlx(_), &[inputs, outputs]) = (self, &factor.shape[..]) else {
            return Ok(factor);
        };
        let stack = Tensor { shape: vec![1, inputs, outputs], ..factor };
        Ok(Tensor { shape: vec![outputs, inputs], ..stack.transposed()? })
    }

    pub fn rank_and_scale(&self, module: &str) -> (usize, f32) {
        match self {
            Self::Peft { ranks, alphas, is_rank_stabilised } => {
                let rank = ranks.of(module);
                let divisor = if *is_rank_stabilised { (rank as f32).sqrt() } else { rank as f32 };
                (rank, alphas.of(module) / divisor)
            }
            Self::Mlx(MlxParameters { rank, scale }) => (*rank, *scale),
        }
    }
}

impl<Number: Copy + DeserializeOwned> ByModule<Number> {
    /// A pattern must match the end of a name, from a dot on.
    fn new(patterns: Option<Map<String, Value>>, default: Number) -> Result<Self> {
        let compile = |(pattern, value): (String, Value)| {
            Ok((Regex::new(&format!(r"(?:^|\.)(?:{pattern})$"))?, serde_json::from_value(value)?))
        };
        let patterns = patterns.into_iter().flatten().map(compile).collect::<Result<_>>()?;
        Ok(Self { patterns, default })
    }

    fn of(&self, module: &str) -> Number {
        let found = self.patterns.iter().find(|(pattern, _)| pattern.is_match(module));
        found.map_or(self.default, |&(_, value)| value)
    }
}

fn parse<Fields: DeserializeOwned>(config: &Value) -> Result<Fields> {
    serde_path_to_error::deserialize(config).context("adapter_config.json is not valid")
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        other => other != "none",
    }
}
