use anyhow::Result;
use mlx_rs::Array;
use slabserve_kernels::{Attention, AttentionSpec, Batch, HeadNorms, Matrix, Slab};
use slabserve_scheduler::StateKind;

use crate::LayerState;
use crate::weights::Weights;

/// Grouped-query attention with rotary positions.
pub struct SelfAttention {
    qkv_proj: Box<dyn Matrix>,
    attention: Box<dyn Attention>,
    o_proj: Box<dyn Matrix>,
    window: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionConfig {
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub qkv_bias: bool,
    pub o_bias: bool,
    /// Set if query and key heads are normalised.
    pub head_norm_eps: Option<f32>,
}

impl SelfAttention {
    /// `[tokens, hidden]` in and out.
    pub fn forward(
        &self,
        x: &Array,
        rotations: &Array,
        batch: &Batch,
        slab: &mut Slab,
    ) -> Result<Array> {
        let qkv = self.qkv_proj.apply(x)?;
        self.o_proj.apply(&self.attention.apply(&qkv, rotations, batch, slab)?)
    }

    pub fn state(&self) -> LayerState<'_> {
        let kind =
            self.window.map_or(StateKind::PagedKv, |window| StateKind::WindowedKv { window });
        LayerState { kind, attention: &*self.attention }
    }

    pub fn load(weights: &Weights, config: AttentionConfig, window: Option<usize>) -> Result<Self> {
        let AttentionConfig { hidden, heads, kv_heads, head_dim, .. } = config;
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        let head_norms = config.head_norm_eps.map(|eps| -> Result<_> {
            let query = weights.norm_weight("q_norm", head_dim)?;
            Ok(HeadNorms { query, key: weights.norm_weight("k_norm", head_dim)?, eps })
        });
        let head_norms = head_norms.transpose()?;
        let spec =
            AttentionSpec { window, head_norms, ..AttentionSpec::plain(heads, kv_heads, head_dim) };
        let qkv = [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)];
        Ok(Self {
            attention: weights.backend.attention(spec)?,
            qkv_proj: weights.linear(&qkv, hidden, config.qkv_bias)?,
            o_proj: weights.linear(&[("o_proj", hidden)], queries, config.o_bias)?,
            window,
        })
    }
}

impl AttentionConfig {
    pub fn parameters(&self) -> usize {
        2 * self.hidden * (self.heads + self.kv_heads) * self.head_dim
    }
}
