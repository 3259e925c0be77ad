//! Causal attention over a paged slab: rotate, store the step's keys and values, attend.
//!
//! Decode rows and prefill chunks go through one call. No version reads a slot that its sequence
//! has not written, so a reused block needs no clearing.

mod cpu;
mod cuda;
mod portable;

use anyhow::{Result, ensure};
use mlx_rs::Array;
use slabserve_scheduler::{BLOCK_TOKENS, BlockCopy, StateKind};

use crate::backend::Kernels;
use crate::cpu::with_stored;
use crate::{Backend, Batch, Slab, Stateful};

pub trait Attention: Stateful {
    /// `[tokens, (heads + 2 * kv_heads) * head_dim]`, queries then keys then values, to
    /// `[tokens, heads * head_dim]`. `rotations` comes from a [`crate::Rope`].
    /// What padding tokens get is arbitrary.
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
    /// For each head, the score of one more key, whose value is zero.
    pub sinks: Option<Vec<f32>>,
    pub head_norms: Option<HeadNorms>,
}

/// RMS normalisation of each query and key head, before it is rotated.
#[derive(Clone, Debug)]
pub struct HeadNorms {
    pub query: Vec<f32>,
    pub key: Vec<f32>,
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
        ensure!(spec.window != Some(0), "a sliding window must hold at least one token");
        Ok(match &self.kernels {
            Kernels::Portable => Box::new(portable::Gathered::new(self, spec)?),
            Kernels::Cuda(_) => Box::new(cuda::Paged::new(self, spec)?),
            Kernels::Cpu(workers) => {
                with_stored!(self.float(), |W| Box::new(cpu::Paged::<W>::new(
                    self,
                    spec,
                    workers.clone()
                )))
            }
        })
    }
}

impl AttentionSpec {
    /// Whole heads rotated, the usual scale, and nothing else.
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
        }
    }

    /// Keys and values in one block.
    pub(crate) fn block_elements(&self) -> usize {
        BLOCK_TOKENS * 2 * self.kv_heads * self.head_dim
    }

    fn kind(&self) -> StateKind {
        self.window.map_or(StateKind::PagedKv, |window| StateKind::WindowedKv { window })
    }

    /// Query heads that share a KV head.
    fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The first key that the query at `position` sees.
    pub(crate) fn first_visible(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }
}

/// Each copy's source and target, once they are known to lie in `slab`.
fn checked_pairs(copies: &[BlockCopy], slab: &Slab) -> Result<Vec<[u32; 2]>> {
    let pairs: Vec<_> = copies.iter().map(|copy| [copy.from.0, copy.to.0]).collect();
    slab.ensure_holds(pairs.iter().flatten().copied())?;
    Ok(pairs)
}
