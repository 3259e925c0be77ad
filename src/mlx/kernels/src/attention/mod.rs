//! Causal attention over a paged slab: rotate, store the step's keys and values, attend.
//!
//! Decode rows and prefill chunks go through one call. No version reads a slot that its sequence
//! has not written, so a reused block needs no clearing. The tokens of a bidirectional media span
//! also see the rest of their span.

mod cpu;
pub(crate) mod cuda;
mod format;
mod metal;
mod portable;
mod window;

use anyhow::{Result, ensure};
pub use format::KvFormat;
use mlx_rs::Array;
use slabserve_core::{BLOCK_TOKENS, BlockCopy};
pub(crate) use window::AttentionWindow;

use crate::backend::Kernels;
use crate::{Backend, Batch, Slab, Stateful};

pub trait Attention: Stateful {
    /// `[tokens, (heads + 2 * kv_heads) * head_dim]`, queries then keys then values, to
    /// `[tokens, heads * head_dim]`. `rotations` comes from a [`crate::Rope`]. The output for
    /// padding tokens is arbitrary. For latents, see [`AttentionSpec::latent`].
    fn apply(
        &self,
        qkv: &Array,
        rotations: &Array,
        batch: &Batch,
        slab: &mut Slab,
    ) -> Result<Array>;
}

#[derive(Clone, Debug)]
pub struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// How many pairs of a head's elements are rotated: element `i` with `i + frequencies`.
    pub frequencies: usize,
    pub scale: f32,
    /// A query sees itself and the `window - 1` keys before it.
    pub window: Option<usize>,
    /// Scores become `cap * tanh(score / cap)`.
    pub softcap: Option<f32>,
    /// Learned attention sinks: for each head, the score of one more key, whose value is zero.
    pub sinks: Option<Vec<f32>>,
    pub head_norms: Option<HeadNorms>,
    /// The latent's size in MLA. Values and results have this size, and each value is
    /// also the tail of its key. The queries' tails follow the values in the input.
    /// Neither tail is normalised or rotated.
    pub latent: Option<usize>,
    /// If set, the input has only queries, and nothing is stored. The slab is that of an earlier
    /// layer with the same heads and window, which has stored the step's keys and values.
    pub shares_kv: bool,
}

/// How every attention layer keeps its keys and values.
#[derive(Clone, Copy, Debug, Default)]
pub struct KvSettings {
    pub format: KvFormat,
    /// Turns on StreamingLLM: a query sees at most the first block, itself and the `bound - 1` keys
    /// before it.
    pub bound: Option<usize>,
}

/// RMS normalisation of each query and key head, before it is rotated.
#[derive(Clone, Debug)]
pub struct HeadNorms {
    pub query: Vec<f32>,
    pub key: Vec<f32>,
    /// If set, values are normalised too.
    pub value: Option<Vec<f32>>,
    pub eps: f32,
}

impl Backend {
    pub fn attention(&self, spec: AttentionSpec) -> Result<Box<dyn Attention>> {
        let AttentionSpec { heads, kv_heads, head_dim, .. } = spec;
        ensure!(
            heads > 0 && head_dim > 0 && heads.is_multiple_of(kv_heads),
            "{heads} query heads of size {head_dim} cannot share {kv_heads} KV heads"
        );
        ensure!(
            2 * spec.frequencies <= head_dim,
            "heads of size {head_dim} are too small to rotate"
        );
        ensure!(
            self.window(&spec).size != Some(0),
            "a sliding window must hold at least one token"
        );
        let value_dim = spec.value_dim();
        ensure!(value_dim > 0, "a latent must have at least one element");
        ensure!(
            spec.latent.is_none() || !spec.shares_kv && spec.head_norms.is_none(),
            "latent attention has no head norms, and shares no KV"
        );
        ensure!(
            self.kv().format != KvFormat::Q4 || head_dim % 2 + value_dim % 2 == 0,
            "q4 needs keys and values of even sizes, not {head_dim} and {value_dim}"
        );
        Ok(match &self.kernels {
            Kernels::Portable if self.metal.is_some() => Box::new(metal::Paged::new(self, spec)?),
            Kernels::Portable => Box::new(portable::Gathered::new(self, spec)?),
            Kernels::Cuda(_) => Box::new(cuda::Paged::new(self, spec)?),
            Kernels::Cpu(workers) => cpu::paged(self, spec, workers.clone()),
        })
    }

    pub(crate) fn window(&self, spec: &AttentionSpec) -> AttentionWindow {
        AttentionWindow::new(spec.window, self.kv().bound)
    }

    /// The size of one block of one layer's keys and values, without padding.
    pub(crate) fn block_bytes(&self, spec: &AttentionSpec) -> usize {
        let codes = self.kv().format.codes();
        let bytes = |dim| codes.map_or(dim * self.float().bytes(), |codes| codes.bytes(dim));
        BLOCK_TOKENS * spec.kv_heads * (bytes(spec.head_dim) + bytes(spec.value_dim()))
    }
}

impl AttentionSpec {
    /// Attention with RoPE on whole heads, the usual scale, and no other option.
    pub fn plain(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self {
            heads,
            kv_heads,
            head_dim,
            frequencies: head_dim / 2,
            scale: (head_dim as f32).sqrt().recip(),
            window: None,
            softcap: None,
            sinks: None,
            head_norms: None,
            latent: None,
            shares_kv: false,
        }
    }

    pub(crate) fn value_dim(&self) -> usize {
        self.latent.unwrap_or(self.head_dim)
    }

    fn query_dim(&self) -> usize {
        self.head_dim + self.latent.unwrap_or(0)
    }

    /// Where a token's queries, keys, values and queries' tails begin in the input, and its width.
    pub(crate) fn columns(&self) -> [usize; 5] {
        let keys = self.heads * self.head_dim;
        let values = keys + self.stored_heads() * self.head_dim;
        let tails = values + self.stored_heads() * self.value_dim();
        [0, keys, values, tails, tails + self.heads * self.latent.unwrap_or(0)]
    }

    /// The number of keys, and of values, in a token's input.
    fn stored_heads(&self) -> usize {
        if self.shares_kv { 0 } else { self.kv_heads }
    }

    /// The number of query heads that share a KV head.
    fn group(&self) -> usize {
        self.heads / self.kv_heads
    }
}

/// Each copy's source and target, after checking that they lie in `slab`.
fn checked_pairs(copies: &[BlockCopy], slab: &Slab) -> Result<Vec<[u32; 2]>> {
    let pairs: Vec<_> = copies.iter().map(|copy| [copy.from.0, copy.to.0]).collect();
    slab.ensure_holds(pairs.iter().flatten().copied())?;
    Ok(pairs)
}
