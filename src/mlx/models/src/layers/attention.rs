use anyhow::{Result, ensure};
use mlx_rs::Array;
use serde::Deserialize;
use slabserve_kernels::{Attention, AttentionSpec, Backend, HeadNorms, QueryScale, Stateful};

use super::qkv::{QkChange, QkForm};
use super::{Linear, OutputGate};
use crate::config::{ModelConfig, Size};
use crate::decoder::{ForwardContext, Layer};
use crate::weights::Weights;

/// Grouped-query attention with rotary positions.
pub struct SelfAttention {
    qkv_proj: Linear,
    qk_change: QkChange,
    /// The scale, and the number of columns that the queries take.
    query_scale: Option<(QueryScale, usize)>,
    attention: Box<dyn Attention>,
    uses_second_rope: bool,
    shared_slab: Option<usize>,
    gate_proj: Option<OutputGate>,
    o_proj: Linear,
    backend: Backend,
}

impl Layer for SelfAttention {
    fn forward(&self, x: &Array, ctx: &mut ForwardContext) -> Result<Array> {
        let (batch, adapters) = (ctx.batch, &ctx.batch.adapters);
        let mut qkv = self.qk_change.apply(self.qkv_proj.apply(x, adapters)?)?;
        if let Some((scale, columns)) = self.query_scale {
            qkv = scale.apply(&self.backend, qkv, columns, batch)?;
        }
        let second = ctx.second_rotations.as_ref().filter(|_| self.uses_second_rope);
        let rotations = second.unwrap_or(&ctx.rotations).clone();
        let slab = match self.shared_slab {
            Some(index) => ctx.earlier_slab(index)?,
            None => ctx.next_slab()?,
        };
        let mut attended = self.attention.apply(&qkv, &rotations, batch, slab)?;
        if let Some(gate_proj) = &self.gate_proj {
            attended = gate_proj.apply(x, &attended, adapters)?;
        }
        self.o_proj.apply(&attended, adapters)
    }

    fn states(&self) -> Vec<&dyn Stateful> {
        if self.shared_slab.is_some() { Vec::new() } else { vec![&*self.attention] }
    }
}

/// The settings of an attention layer. They start as Llama's, and a family changes what differs.
#[derive(Clone)]
pub struct AttentionConfig {
    pub hidden: usize,
    pub spec: AttentionSpec,
    pub qkv_bias: bool,
    pub o_bias: bool,
    pub v_name: &'static str,
    pub o_name: &'static str,
    /// The names and the epsilon of the norms of query and key heads.
    pub head_norms: Option<([&'static str; 2], f32)>,
    /// If set with `head_norms`, value heads have a norm too, which has no weight.
    pub normalises_values: bool,
    /// If set, `q_proj` follows each head with a gate for that head's output.
    pub gated: bool,
    /// The name of the fused projection, if queries, keys and values are stored as one.
    pub fused_name: Option<&'static str>,
    pub qk_form: QkForm,
    pub query_scale: Option<QueryScale>,
    /// Whether the layer takes the model's second set of rotary frequencies, if there is one.
    pub uses_second_rope: bool,
    /// If set, the layer makes no keys or values, and reads those in the slab with this index.
    pub shared_slab: Option<usize>,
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
            v_name: "v_proj",
            o_name: "o_proj",
            head_norms: None,
            normalises_values: false,
            gated: false,
            fused_name: None,
            qk_form: QkForm::Plain,
            query_scale: None,
            uses_second_rope: false,
            shared_slab: None,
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
        let shares_kv = config.shared_slab.is_some();
        if config.fused_name.is_none() && !shares_kv {
            qkv.extend([project("k_proj", kv_heads)?, project(config.v_name, kv_heads)?]);
        }

        let head_norms = config.head_norms.map(|([query, key], eps)| -> Result<_> {
            let ones = || vec![1.0; head_dim];
            Ok(HeadNorms {
                query: weights.norm_weight(query, head_dim)?,
                key: if shares_kv { ones() } else { weights.norm_weight(key, head_dim)? },
                value: config.normalises_values.then(ones),
                eps,
            })
        });
        let head_norms = head_norms.transpose()?;
        let spec = AttentionSpec { window, head_norms, shares_kv, ..config.spec.clone() };
        Ok(Box::new(Self {
            qkv_proj: weights.fuse(&qkv)?,
            qk_change: QkChange::load(weights, config.qk_form, &spec)?,
            query_scale: config.query_scale.map(|scale| (scale, heads * head_dim)),
            uses_second_rope: config.uses_second_rope,
            shared_slab: config.shared_slab,
            attention: weights.backend.attention(spec)?,
            gate_proj: config
                .gated
                .then(|| OutputGate::new(weights, weights.fuse(&gates)?))
                .transpose()?,
            o_proj: weights.linear(
                config.o_name,
                [config.hidden, heads * head_dim],
                config.o_bias,
            )?,
            backend: weights.backend.clone(),
        }))
    }
}
