//! Scatters into the slab, then gathers each sequence's keys into padded batches for MLX.

mod codec;
mod groups;
mod heads;

use anyhow::Result;
use codec::Codec;
pub use groups::Groups;
use groups::{Group, Layout, MAX_GATHERED_KEYS, Visible};
use heads::Heads;
use mlx_rs::fast::{self, ScaledDotProductAttentionMask};
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, Dtype, ops, transforms};
use slabserve_core::{BLOCK_TOKENS, BlockCopy, StateKind};

use super::{Attention, AttentionSpec, checked_pairs};
use crate::batch::PagedRow;
use crate::tensor::dims;
use crate::{Backend, Batch, Slab, Stateful};

pub struct Gathered {
    pub backend: Backend,
    pub spec: AttentionSpec,
    pub layout: Layout,
    heads: Heads,
    sinks: Option<Array>,
}

impl Gathered {
    pub fn new(backend: &Backend, spec: AttentionSpec) -> Result<Self> {
        let vector = |values: &Vec<f32>| backend.vector(values, backend.activations());
        let parts = if spec.latent.is_some() { 1 } else { 2 };
        Ok(Self {
            backend: backend.clone(),
            layout: Layout { window: backend.window(&spec), kv_heads: spec.kv_heads, parts },
            heads: Heads::new(backend, &spec)?,
            sinks: spec.sinks.as_ref().map(vector).transpose()?,
            spec,
        })
    }

    /// Stores the step's keys and values, and returns its queries as `[tokens, heads, query_dim]`.
    pub fn store(
        &self,
        qkv: &Array,
        rotations: &Array,
        batch: &Batch,
        slab: &mut Slab,
    ) -> Result<Array> {
        let (queries, parts) = self.heads.prepare(qkv, rotations)?;
        let (rows, layout) = (batch.paged_rows(slab, self.kind())?, self.layout);
        let written = batch.tables((slab.pool, layout), || {
            let slots = Vec::from_iter(rows.iter().flat_map(PagedRow::written_slots));
            let [heads, parts] = [layout.kv_heads, layout.parts].map(|it| it as u32);
            let heads = slots.iter().flat_map(|slot| slot * heads..(slot + 1) * heads);
            let vectors =
                (0..parts).flat_map(|part| heads.clone().map(move |it| it * parts + part));
            let vectors = self.backend.upload_indices(&Vec::from_iter(vectors))?;
            Ok(vectors.reshape(&[-1, layout.kv_heads as i32])?.split_equal(parts as i32, 0)?)
        })?;
        for (vectors, part) in written.iter().zip(parts) {
            slab.replace_rows(vectors, &part.try_index(..vectors.dim(0))?)?;
        }
        Ok(queries)
    }

    /// Returns `[rows * queries, heads * value_dim]` for each group.
    pub fn attend(&self, queries: &Array, slab: &Slab, groups: &[Group]) -> Result<Vec<Array>> {
        let (mut attended, mut gathered) = (Vec::new(), 0);
        for group in groups {
            gathered += group.rows * group.keys;
            // MLX allocates as it queues, so only a wait keeps the copies within the bound.
            if gathered > MAX_GATHERED_KEYS && !attended.is_empty() {
                transforms::eval(&attended)?;
                gathered = group.rows * group.keys;
            }
            attended.push(self.attend_group(&group.queries.of(queries)?, slab, group)?);
        }
        Ok(attended)
    }

    /// Turns the results of all groups into the layer's output.
    pub fn finish(&self, attended: &Array, groups: &Groups, slab: &mut Slab) -> Result<Array> {
        slab.mark_read(attended)?;
        self.heads.values.hadamard(&groups.results.of(attended)?)
    }

    fn attend_group(&self, queries: &Array, slab: &Slab, group: &Group) -> Result<Array> {
        let spec = &self.spec;
        let [rows, heads, kv_heads, dim] =
            dims([group.rows, spec.heads, spec.kv_heads, spec.query_dim()]);
        let [keys, values] = self.gather(slab, group, queries.dtype())?;
        let mask = if let Visible::Mask(mask) = &group.visible { Some(mask) } else { None };
        let fused = |queries: Array| {
            let (mask, sinks) =
                (mask.map(ScaledDotProductAttentionMask::Array), self.sinks.as_ref());
            fast::scaled_dot_product_attention(queries, &keys, &values, spec.scale, mask, sinks)
        };
        let by_head = || queries.reshape(&[rows, -1, heads, dim])?.swap_axes(1, 2);
        let is_decode = queries.dim(0) == rows;
        let mut attended = match spec.softcap {
            Some(cap) => {
                self.attend_capped(&by_head()?, &keys, &values, mask, cap)?.swap_axes(1, 2)?
            }
            // A KV head's queries share their mask, so they can be the rows of one matmul.
            None if is_decode && mask.is_some() && self.sinks.is_none() => {
                fused(queries.reshape(&[rows, kv_heads, -1, dim])?)?
            }
            None if is_decode => fused(queries.expand_dims(2)?)?,
            None => fused(by_head()?)?.swap_axes(1, 2)?,
        };
        if spec.latent.is_some() {
            attended = attended.try_index((.., .., .., spec.head_dim as i32..))?;
        }
        Ok(attended.reshape(&[queries.dim(0), -1])?)
    }

    /// The keys and the values, as `[rows, kv_heads, keys, query_dim]`. A latent's key stands in for
    /// its value, since cutting the result is cheaper than cutting every key.
    fn gather(&self, slab: &Slab, group: &Group, dtype: Dtype) -> Result<[Array; 2]> {
        let Heads { keys, values, .. } = &self.heads;
        let shape =
            dims([self.layout.parts * group.rows, self.spec.kv_heads, group.keys, self.width()]);
        let mut stored = slab.read_rows(&group.vectors)?.reshape(&shape)?;
        if let Visible::First(count) = group.visible {
            stored = stored.try_index((.., .., ..count as i32))?;
        }
        if self.spec.latent.is_none() {
            let both = keys.decode(&stored, dtype)?.split_equal(2, 0)?;
            return Ok([both[0].clone(), both[1].clone()]);
        }
        let whole = if let Codec::Float(_) = keys {
            keys.decode(&stored, dtype)?
        } else {
            let parts = stored.split_at_indices(&dims([keys.width(self.spec.head_dim)]), 3)?;
            ops::concatenate(
                &[keys.decode(&parts[0], dtype)?, values.decode(&parts[1], dtype)?],
                3,
            )?
        };
        Ok([whole.clone(), whole])
    }

    /// Attention with soft-capped scores, which MLX's fused attention does not support.
    fn attend_capped(
        &self,
        queries: &Array,
        keys: &Array,
        values: &Array,
        mask: Option<&Array>,
        cap: f32,
    ) -> Result<Array> {
        let by_kv_head = |it: &Array| it.reshape(&[it.dim(0), keys.dim(1), -1, it.dim(3)]);
        let by_head = |it: Array| it.reshape(&[it.dim(0), queries.dim(1), -1, it.dim(3)]);
        let scores = by_head(by_kv_head(queries)?.matmul(keys.swap_axes(2, 3)?)?)?;
        let scores = ops::tanh(scores.multiply(Array::from_f32(self.spec.scale / cap))?)?;
        let scores = mask.iter().try_fold(scores.multiply(Array::from_f32(cap))?, ops::add)?;
        let mut total = scores.logsumexp_axis(3, true)?;
        if let Some(sinks) = &self.sinks {
            total = ops::logaddexp(total, sinks.reshape(&[-1, 1, 1])?)?;
        }
        let weights = scores.subtract(total)?.exp()?.as_dtype(values.dtype())?;
        Ok(by_head(by_kv_head(&weights)?.matmul(values)?)?)
    }

    /// The size of one of the slab's vectors.
    fn width(&self) -> usize {
        let Heads { keys, values, .. } = &self.heads;
        (keys.width(self.spec.head_dim) + values.width(self.spec.value_dim())) / self.layout.parts
    }
}

impl Stateful for Gathered {
    fn kind(&self) -> StateKind {
        self.layout.window.kind()
    }

    fn unit_bytes(&self) -> usize {
        self.backend.block_bytes(&self.spec)
    }

    fn new_slab(&self, blocks: usize) -> Result<Slab> {
        let shape = dims([blocks * BLOCK_TOKENS * self.layout.vectors_in_slot(), self.width()]);
        self.backend.slab(blocks, &shape, self.heads.keys.dtype())
    }

    fn copy_blocks(&self, copies: &[BlockCopy], slab: &mut Slab) -> Result<()> {
        let (pairs, size) = (checked_pairs(copies, slab)?, BLOCK_TOKENS as u32);
        let vectors = |side: usize| {
            let slots = pairs.iter().flat_map(|pair| pair[side] * size..(pair[side] + 1) * size);
            self.layout.vectors_of(&self.backend, slots)
        };
        slab.replace_rows(&vectors(1)?, &slab.read_rows(&vectors(0)?)?)
    }
}

impl Attention for Gathered {
    fn apply(
        &self,
        qkv: &Array,
        rotations: &Array,
        batch: &Batch,
        slab: &mut Slab,
    ) -> Result<Array> {
        let rows = batch.paged_rows(slab, self.kind())?;
        let tables = batch.tables((slab.pool, self.layout), || {
            self.layout.groups(&self.backend, rows.iter(), vec![], batch.tokens())
        })?;
        let queries = self.store(qkv, rotations, batch, slab)?;
        let attended = ops::concatenate(&self.attend(&queries, slab, &tables.groups)?, 0)?;
        self.finish(&attended, &tables, slab)
    }
}
