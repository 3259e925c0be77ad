use anyhow::{Result, ensure};
use mlx_rs::Array;
use serde::Deserialize;
use slabserve_kernels::{Attention, AttentionSpec, Backend, HeadNorms, Stateful};

use super::Linear;
use super::qkv::{QkChange, QkForm};
use crate::config::{ModelConfig, Size};
use crate::decoder::{ForwardContext, Layer};
use crate::weights::Weights;

/// Grouped-query attention with rotary positions.
pub struct SelfAttention {
    qkv_proj: Linear,
    qk_change: QkChange,
    attention: Box<dyn Attention>,
    slides: bool,
    gate_proj: Option<Linear>,
    o_proj: Linear,
    backend: Backend,
}

impl Layer for SelfAttention {
    fn forward(&self, x: &Array, ctx: &mut ForwardContext) -> Result<Array> {
        let adapters = &ctx.batch.adapters;
        let (qkv, slab) = (self.qkv_proj.apply(x, adapters)?, ctx.next_slab()?);
        let rotations = ctx.sliding_rotations.as_ref().filter(|_| self.slides);
        let (qkv, rotations) = (self.qk_change.apply(qkv)?, rotations.unwrap_or(&ctx.rotations));
        let mut attended = self.attention.apply(&qkv, rotations, ctx.batch, slab)?;
        if let Some(gate_proj) = &self.gate_proj {
            attended = self.backend.sigmoid_gate(&attended, &gate_proj.apply(x, adapters)?)?;
        }
        self.o_proj.apply(&attended, adapters)
    }

    fn states(&self) -> Vec<&dyn Stateful> {
        vec![&*self.attention]
    }
}

/// The settings of an attention layer. They start as Llama's, and a family changes what differs.
#[derive(Clone)]
pub struct AttentionConfig {
    pub hidden: usize,
    pub spec: AttentionSpec,
    pub qkv_bias: bool,
    pub o_bias: bool,
    pub o_name: &'static str,
    /// The names and the epsilon of the norms of query and key heads.
    pub head_norms: Option<([&'static str; 2], f32)>,
    /// If set, `q_proj` follows each head with a gate for that head's output.
    pub gated: bool,
    /// The name of the fused projection, if queries, keys and values are stored as one.
    pub fused_name: Option<&'static str>,
    pub qk_form: QkForm,
}

#[derive(Deserialize)]
struct Fields {
    hidden_size: Size,
    num_attention_heads: Size,
    num_key_value_heads: Option<Size>,
    head_dim: Option<Size>,
    attention_bias: Option<bool>,
}

impl AttentionConfig {
    /// If neither the config nor the family gives a `head_dim`, the heads share the hidden size.
    pub fn read(config: &ModelConfig, default_head_dim: Option<usize>) -> Result<Self> {
        let fields: Fields = config.parse()?;
        let (hidden, heads) = (fields.hidden_size.0, fields.num_attention_heads.0);
        let head_dim =
            fields.head_dim.map(|size| size.0).or(default_head_dim).unwrap_or(hidden / heads);
        ensure!(head_dim > 0, "hidden_size {hidden} is less than num_attention_heads {heads}");
        let kv_heads = fields.num_key_value_heads.map_or(heads, |size| size.0);
        ensure!(
            heads.is_multiple_of(kv_heads),
            "num_attention_heads {heads} is not a multiple of num_key_value_heads {kv_heads}"
        );
        let (spec, biased) =
            (AttentionSpec::plain(heads, kv_heads, head_dim), fields.attention_bias == Some(true));
        Ok(Self {
            hidden,
            spec,
            qkv_bias: biased,
            o_bias: biased,
            o_name: "o_proj",
            head_norms: None,
            gated: false,
            fused_name: None,
            qk_form: QkForm::Plain,
        })
    }
}

impl SelfAttention {
    pub fn load(
        weights: &Weights,
        config: &AttentionConfig,
        window: Option<usize>,
    ) -> Result<Box<dyn Layer>> {
        let AttentionSpec { heads, kv_heads, head_dim, .. } = config.spec;
        let project = |name, heads| {
            weights.projection(name, [heads * head_dim, config.hidden], config.qkv_bias)
        };
        let (mut qkv, gates) = if config.gated {
            let both = project("q_proj", 2 * heads)?;
            let half = |head, half| both.outputs((2 * head + half) * head_dim, head_dim);
            (0..heads).map(|head| (half(head, 0), half(head, 1))).unzip()
        } else if let Some(name) = config.fused_name {
            (vec![project(name, heads + 2 * kv_heads)?], vec![])
        } else {
            (vec![project("q_proj", heads)?], vec![])
        };
        if config.fused_name.is_none() {
            qkv.extend([project("k_proj", kv_heads)?, project("v_proj", kv_heads)?]);
        }

        let head_norms = config.head_norms.map(|([query, key], eps)| -> Result<_> {
            Ok(HeadNorms {
                query: weights.norm_weight(query, head_dim)?,
                key: weights.norm_weight(key, head_dim)?,
                eps,
            })
        });
        let spec =
            AttentionSpec { window, head_norms: head_norms.transpose()?, ..config.spec.clone() };
        Ok(Box::new(Self {
            qkv_proj: weights.fuse(&qkv)?,
            qk_change: QkChange::load(weights, config.qk_form, &spec)?,
            slides: window.is_some(),
            attention: weights.backend.attention(spec)?,
            gate_proj: config.gated.then(|| weights.fuse(&gates)).transpose()?,
            o_proj: weights.linear(
                config.o_name,
                [config.hidden, heads * head_dim],
                config.o_bias,
            )?,
            backend: weights.backend.clone(),
        }))
    }
}
