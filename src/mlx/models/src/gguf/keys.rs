//! Reads the settings of a GGUF file's architecture, from its keys and from its tensors.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};
use slabserve_files::gguf::Metadata;
use slabserve_kernels::Float;

use super::view::View;
use crate::config::Size;
use crate::families::MAX_LAYERS;

pub type Config = Map<String, Value>;

/// No head has this many pairs.
const MAX_ROPE_FACTORS: usize = 1 << 12;

/// The fields that mean the same in every family, each with its key.
const COMMON: [(&str, &str); 16] = [
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("max_position_embeddings", "context_length"),
    ("num_attention_heads", "attention.head_count"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("sliding_window", "attention.sliding_window"),
    ("q_lora_rank", "attention.q_lora_rank"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("num_experts", "expert_count"),
    ("num_local_experts", "expert_count"),
    ("n_routed_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("n_shared_experts", "expert_shared_count"),
    ("n_group", "expert_group_count"),
    ("topk_group", "expert_group_used_count"),
];

pub struct Keys<'a> {
    /// This leaves out the layers that draft further tokens.
    pub layers: usize,
    architecture: &'static str,
    metadata: &'a Metadata,
    tensors: &'a BTreeMap<String, View>,
    has_weights: bool,
}

/// The sizes of a Mamba or Gated DeltaNet layer.
#[derive(Clone, Copy)]
pub struct Ssm {
    pub heads: usize,
    /// The width of all the heads' values.
    pub width: usize,
    /// Each group of heads shares its keys.
    pub groups: usize,
    pub state: usize,
    pub taps: usize,
}

impl<'a> Keys<'a> {
    pub fn new(
        architecture: &'static str,
        metadata: &'a Metadata,
        tensors: &'a BTreeMap<String, View>,
        has_weights: bool,
    ) -> Result<Self> {
        let mut keys = Self { layers: 0, architecture, metadata, tensors, has_weights };
        let (all, drafting) = (keys.size("block_count")?, keys.size_or("nextn_predict_layers", 0)?);
        ensure!(all <= MAX_LAYERS, "it claims {all} layers, but the limit is {MAX_LAYERS}");
        keys.layers = all.saturating_sub(drafting);
        Ok(keys)
    }

    /// Returns null for an absent key. A list with a size for each layer gives its largest, since
    /// layers of other kinds have zero.
    pub fn get(&self, key: &str) -> Result<Value> {
        Ok(match self.list(key) {
            Some(list) => list.iter().map(|&size| size as u64).max().into(),
            None => self.metadata.get(&self.full(key))?.unwrap_or_default(),
        })
    }

    pub fn or(&self, key: &str, default: impl Into<Value>) -> Result<Value> {
        self.get(key).map(|value| if value.is_null() { default.into() } else { value })
    }

    pub fn list(&self, key: &str) -> Option<&'a [f64]> {
        self.metadata.numbers(&self.full(key))
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        let size = self.size_or(key, 0)?;
        ensure!(size > 0, "it has no {}", self.full(key));
        Ok(size)
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        let size = serde_json::from_value::<Size<0>>(self.or(key, default)?);
        Ok(size.with_context(|| format!("{} is not valid", self.full(key)))?.0)
    }

    pub fn head_dim(&self) -> Result<usize> {
        let heads = self.size_or("attention.head_count", 1)?.max(1);
        self.size_or("attention.key_length", self.size("embedding_length")? / heads)
    }

    pub fn kv_heads(&self) -> Result<usize> {
        self.size_or("attention.head_count_kv", self.size_or("attention.head_count", 0)?)
    }

    pub fn ssm(&self) -> Result<Ssm> {
        let (heads, width) = (self.size("ssm.time_step_rank")?, self.size("ssm.inner_size")?);
        let (groups, state) = (self.size("ssm.group_count")?, self.size("ssm.state_size")?);
        ensure!(
            heads.is_multiple_of(groups) && width.is_multiple_of(heads),
            "{width} values do not make {heads} heads in {groups} groups"
        );
        Ok(Ssm { heads, width, groups, state, taps: self.size("ssm.conv_kernel")? })
    }

    /// Finds a tensor outside the layers, or else in the first layer that has it.
    pub fn tensor(&self, name: &str) -> Option<&'a View> {
        let in_layers = || (0..self.layers).find_map(|layer| self.tensor_in(layer, name));
        self.tensors.get(name).or_else(in_layers)
    }

    pub fn tensor_in(&self, layer: usize, name: &str) -> Option<&'a View> {
        self.tensors.get(&format!("blk.{layer}.{name}"))
    }

    pub fn has(&self, tensor: &str) -> bool {
        self.tensor(tensor).is_some()
    }

    /// The number of a matrix's outputs, or zero if no layer has it.
    pub fn outputs(&self, tensor: &str) -> usize {
        self.tensor(tensor).map_or(0, |view| view.shape()[0])
    }

    /// Lists each layer as recurrent if it has `tensor`, and as attention if not.
    pub fn layer_types(&self, tensor: &str) -> Value {
        let kind = |layer| match self.tensor_in(layer, tensor) {
            Some(_) => "linear_attention",
            None => "full_attention",
        };
        (0..self.layers).map(kind).collect()
    }

    /// Reads a tensor that divides each rotary frequency. Without weights, ones stand in for it.
    pub fn rope_factors(&self, name: &str) -> Result<Option<Vec<f32>>> {
        let Some(view) = self.tensors.get(&format!("{name}.weight")) else { return Ok(None) };
        let count = view.element_count();
        ensure!(count <= MAX_ROPE_FACTORS, "{name} has {count} entries");
        view.check(&[count])?;
        if !self.has_weights {
            return Ok(Some(vec![1.0; count]));
        }
        view.read(&[count], Float::F32)?.to_f32().map(Some)
    }

    /// Returns the fields of `config.json` that every architecture reads alike.
    pub fn common_config(&self) -> Result<Config> {
        let embedding = self.tensors.get("token_embd.weight").context("it has no token_embd")?;
        let (head_dim, has_qkv_bias) =
            (self.head_dim()?, self.has("attn_q.bias") || self.has("attn_qkv.bias"));
        let rotated = self.size_or("rope.dimension_count", head_dim)?;
        let mut config = fields(json!({
            "vocab_size": embedding.shape()[0],
            "tie_word_embeddings": !self.tensors.contains_key("output.weight"),
            "num_hidden_layers": self.layers,
            "num_key_value_heads": self.kv_heads()?,
            "head_dim": head_dim,
            "attention_bias": has_qkv_bias,
            "mlp_bias": self.has("ffn_up.bias"),
            "rope_theta": self.or("rope.freq_base", 10_000)?,
            "rope_scaling": self.rope_scaling()?,
            "rope_freqs": self.rope_factors("rope_freqs")?,
            "partial_rotary_factor": ratio(rotated, head_dim),
        }));
        for (field, key) in COMMON {
            let value = self.get(key)?;
            // Zero means none.
            config.extend((!value.is_null() && value != 0).then(|| (field.into(), value)));
        }
        const PATTERN: &str = "attention.sliding_window_pattern";
        if let Some(slides) = self.list(PATTERN) {
            let kind = |&it: &f64| if it == 0.0 { "full_attention" } else { "sliding_attention" };
            config
                .insert("layer_types".into(), slides.iter().take(self.layers).map(kind).collect());
        } else {
            config.extend(fields(json!({"sliding_window_pattern": self.get(PATTERN)?})));
        }
        Ok(config)
    }

    pub fn rope_scaling(&self) -> Result<Value> {
        let get = |key| self.get(&format!("rope.scaling.{key}"));
        let (kind, factor) =
            (get("type")?, self.or("rope.scaling.factor", self.get("rope.scale_linear")?)?);
        // As in llama.cpp, a factor with no type is linear.
        let kind = match kind.as_str().unwrap_or("linear") {
            "none" | "longrope" => "default",
            _ if factor.is_null() || factor == 0 => "default",
            kind @ ("linear" | "yarn") => kind,
            other => bail!("rope.scaling.type is {other:?}, and not linear, yarn or longrope"),
        };
        Ok(Value::Object(fields(json!({
            "rope_type": kind,
            "factor": factor,
            "original_max_position_embeddings": get("original_context_length")?,
            "attention_factor": get("yarn_attn_factor")?,
            "beta_fast": get("yarn_beta_fast")?,
            "beta_slow": get("yarn_beta_slow")?,
            "truncate": get("yarn_truncate")?,
        }))))
    }

    fn full(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }
}

/// Returns the fields of `object` that are not null, so that a family's defaults fill in the rest.
pub fn fields(object: Value) -> Config {
    let Value::Object(mut fields) = object else { return Config::new() };
    fields.retain(|_, value| !value.is_null());
    fields
}

/// Returns a factor that gives `part` when it multiplies `whole` and the result is rounded down.
pub fn ratio(part: usize, whole: usize) -> f64 {
    let exact = part as f64 / whole as f64;
    if ((exact * whole as f64) as usize) < part { exact.next_up() } else { exact }
}
