//! Multi-head latent attention (arXiv 2405.04434). A token leaves one latent and one rotary key for
//! all heads. Keys and values are never made: queries are taken to the latent's space instead, and
//! results are brought back from it.

use anyhow::{Result, ensure};
use mlx_rs::{Array, ops};
use serde::Deserialize;
use slabserve_kernels::{Attention, AttentionSpec, HeadMatrices, HeadWeights, Norm, Stateful};

use super::Linear;
use crate::config::{ModelConfig, Size, derived_size};
use crate::decoder::{ForwardContext, Layer};
use crate::weights::Weights;

/// The norms of the two latents ignore `rms_norm_eps`.
const EPS: f32 = 1e-6;

pub struct LatentAttention {
    /// `q_a_proj` and its norm, if queries have a latent of their own.
    q_a: Option<(Linear, Box<dyn Norm>)>,
    q_proj: Linear,
    kv_a_proj: Linear,
    kv_a_layernorm: Box<dyn Norm>,
    embed_q: Box<dyn HeadMatrices>,
    attention: Box<dyn Attention>,
    unembed_out: Box<dyn HeadMatrices>,
    o_proj: Linear,
    config: LatentConfig,
}

#[derive(Clone, Copy, Deserialize)]
pub struct LatentConfig {
    hidden_size: Size,
    num_attention_heads: Size,
    q_lora_rank: Option<Size>,
    kv_lora_rank: Size,
    qk_nope_head_dim: Size,
    pub qk_rope_head_dim: Size,
    v_head_dim: Size,
    attention_bias: Option<bool>,
    rope_interleave: Option<bool>,
    /// This factor multiplies the attention scores.
    #[serde(skip)]
    gain: f32,
}

impl Layer for LatentAttention {
    fn forward(&self, x: &Array, ctx: &mut ForwardContext) -> Result<Array> {
        let adapters = &ctx.batch.adapters;
        let LatentConfig { num_attention_heads, kv_lora_rank, qk_nope_head_dim, .. } = self.config;
        let by_head = [x.dim(0), num_attention_heads.0 as i32, -1];
        // With activations rounded to 8 bits, this layer would give a model most of its error.
        let project = |linear: &Linear, x: &Array| linear.apply_finely(x, adapters);
        let queries = match &self.q_a {
            Some((q_a_proj, norm)) => project(&self.q_proj, &norm.apply(&project(q_a_proj, x)?)?)?,
            None => project(&self.q_proj, x)?,
        };
        // Queries and keys are each split where their rotary part begins.
        let q = queries.reshape(&by_head)?.split_at_indices(&[qk_nope_head_dim.0 as i32], 2)?;
        let kv = project(&self.kv_a_proj, x)?.split_at_indices(&[kv_lora_rank.0 as i32], 1)?;
        let parts = [
            self.in_halves(&q[1])?,
            self.in_halves(&kv[1])?,
            self.kv_a_layernorm.apply(&kv[0].contiguous()?)?,
            self.embed_q.apply(&q[0].contiguous()?)?,
        ];
        let (qkv, rotations) = (ops::concatenate(&parts, 1)?, ctx.rotations.clone());
        let latents = self.attention.apply(&qkv, &rotations, ctx.batch, ctx.next_slab()?)?;
        project(&self.o_proj, &self.unembed_out.apply(&latents.reshape(&by_head)?)?)
    }

    fn states(&self) -> Vec<&dyn Stateful> {
        vec![&*self.attention]
    }
}

impl LatentAttention {
    /// Flattens and reorders rotary parts: checkpoints pair neighbours, but the kernel pairs a
    /// head's two halves.
    fn in_halves(&self, parts: &Array) -> Result<Array> {
        let (tokens, pairs) = (parts.dim(0), self.config.qk_rope_head_dim.0 as i32 / 2);
        if self.config.rope_interleave == Some(false) {
            return Ok(parts.reshape(&[tokens, -1])?);
        }
        Ok(parts.reshape(&[tokens, -1, pairs, 2])?.swap_axes(2, 3)?.reshape(&[tokens, -1])?)
    }

    pub fn load(weights: &Weights, config: LatentConfig) -> Result<Box<dyn Layer>> {
        let [hidden, heads, rank, nope, rope, value] = config.sizes();
        let biased = config.attention_bias == Some(true);
        let (q_a, q_proj) = match config.q_lora_rank {
            Some(Size(q_rank)) => {
                let q_a_proj = weights.linear("q_a_proj", [q_rank, hidden], biased)?;
                let norm = weights.rms_norm("q_a_layernorm", q_rank, EPS)?;
                (
                    Some((q_a_proj, norm)),
                    weights.linear("q_b_proj", [heads * (nope + rope), q_rank], false)?,
                )
            }
            None => (None, weights.linear("q_proj", [heads * (nope + rope), hidden], false)?),
        };
        let [embed_q, unembed_out] = config.head_weights(weights)?;
        let spec = AttentionSpec {
            latent: Some(rank),
            scale: config.gain / ((nope + rope) as f32).sqrt(),
            ..AttentionSpec::plain(heads, 1, rope)
        };
        Ok(Box::new(Self {
            q_a,
            q_proj,
            kv_a_proj: weights.linear("kv_a_proj_with_mqa", [rank + rope, hidden], biased)?,
            kv_a_layernorm: weights.rms_norm("kv_a_layernorm", rank, EPS)?,
            embed_q: weights.head_matrices(&embed_q)?,
            attention: weights.backend.attention(spec)?,
            unembed_out: weights.head_matrices(&unembed_out)?,
            o_proj: weights.linear("o_proj", [hidden, heads * value], biased)?,
            config,
        }))
    }
}

impl LatentConfig {
    pub fn read(config: &ModelConfig) -> Result<Self> {
        let read: Self = config.parse()?;
        let [_, heads, rank, nope, rope, value] = read.sizes();
        ensure!(rope.is_multiple_of(2), "qk_rope_head_dim must be even, not {rope}");
        derived_size(
            heads * (rank + nope + rope + value),
            "num_attention_heads times the sizes of a head",
        )?;
        Ok(Self { gain: yarn_gain(config), ..read })
    }

    fn sizes(self) -> [usize; 6] {
        [
            self.hidden_size,
            self.num_attention_heads,
            self.kv_lora_rank,
            self.qk_nope_head_dim,
            self.qk_rope_head_dim,
            self.v_head_dim,
        ]
        .map(|size| size.0)
    }

    /// Finds the matrices into and out of the latent space. Both are in `kv_b_proj`, unless MLX's
    /// converter has split them.
    fn head_weights(self, weights: &Weights) -> Result<[HeadWeights; 2]> {
        let [_, heads, rank, nope, _, value] = self.sizes();
        let cut =
            |name: &str, shape: &[usize], rows: std::ops::Range<usize>, transposed| -> Result<_> {
                let all = weights.at(name).tensor("weight", shape)?;
                let stride = all.element_count() / (heads * shape[shape.len() - 1]);
                let of_head =
                    |head: usize| all.rows(head * stride + rows.start..head * stride + rows.end);
                Ok(HeadWeights { tensors: (0..heads).map(of_head).collect(), transposed })
            };
        if weights.has_under("embed_q") || weights.has_under("unembed_out") {
            return Ok([
                cut("embed_q", &[heads, rank, nope], 0..rank, false)?,
                cut("unembed_out", &[heads, value, rank], 0..value, false)?,
            ]);
        }
        let shape = [heads * (nope + value), rank];
        Ok([
            cut("kv_b_proj", &shape, 0..nope, true)?,
            cut("kv_b_proj", &shape, nope..nope + value, false)?,
        ])
    }
}

/// YaRN scales the whole of each query and key, on top of the gain of their rotary parts.
fn yarn_gain(config: &ModelConfig) -> f32 {
    let of_key = |key: &str| {
        let rope = &config.0[key];
        let is_scaled = rope["rope_type"].as_str().or(rope["type"].as_str())? != "default";
        let (factor, strength) = (rope["factor"].as_f64()?, rope["mscale_all_dim"].as_f64()?);
        is_scaled.then(|| 1.0 + 0.1 * strength * factor.max(1.0).ln())
    };
    of_key("rope_scaling").or(of_key("rope_parameters")).unwrap_or(1.0).powi(2) as f32
}
