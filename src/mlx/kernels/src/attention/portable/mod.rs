//! Scatters into the slab, then gathers each sequence's keys into padded batches for MLX.

mod codec;

use std::collections::BTreeMap;

use anyhow::Result;
use codec::Codec;
use mlx_rs::ops::indexing::{TryIndexOp, scatter_single};
use mlx_rs::{Array, Dtype, fast, ops, transforms};
use slabserve_core::{BLOCK_TOKENS, BlockCopy, StateKind};

use super::{Attention, AttentionSpec, AttentionWindow, checked_pairs};
use crate::batch::PagedRow;
use crate::tensor::dims;
use crate::{Backend, Batch, Slab, Stateful};

/// Padded key counts are multiples of this, so that buffers of one step fit the next.
const KEY_PADDING: usize = 64;

/// The most keys that are copied out of the slab at once, unless one row has more. The pool sets no
/// such bound, because every row gets its own copy of a prefix that they share.
const MAX_GATHERED_KEYS: usize = 1 << 17;

/// The slab is `[slots, kv_heads, width]`: a key and then a value, as their codecs keep them.
pub struct Gathered {
    backend: Backend,
    spec: AttentionSpec,
    reach: AttentionWindow,
    keys: Codec,
    values: Codec,
    sinks: Option<Array>,
    /// The weights of the norms of queries, keys and values.
    head_norms: [Option<Array>; 3],
}

struct Tables {
    written_slots: Array,
    groups: Vec<Group>,
    /// For each token, where its result lies among those of all groups.
    results: Array,
}

/// Rows of about one size, attended as one batch. Padding repeats a row's last query and key.
struct Group {
    /// `[rows, queries]` of indices into the step's tokens.
    queries: Array,
    /// `[rows, keys]` of slab slots.
    slots: Array,
    /// `[rows, 1, queries, keys]`.
    visible: Array,
}

impl Gathered {
    pub fn new(backend: &Backend, spec: AttentionSpec) -> Result<Self> {
        let vector = |values: &Vec<f32>| backend.vector(values, backend.activations());
        let sinks = spec.sinks.as_ref().map(vector).transpose()?;
        let norm = |weight: Option<&Vec<f32>>| weight.map(|it| backend.norm_weight(it)).transpose();
        let norms = spec.head_norms.as_ref();
        let head_norms = [
            norm(norms.map(|norms| &norms.query))?,
            norm(norms.map(|norms| &norms.key))?,
            norm(norms.and_then(|norms| norms.value.as_ref()))?,
        ];
        let (keys, values) =
            (Codec::new(backend, spec.head_dim)?, Codec::new(backend, spec.value_dim())?);
        Ok(Self {
            backend: backend.clone(),
            reach: backend.reach(&spec),
            keys,
            values,
            spec,
            sinks,
            head_norms,
        })
    }

    fn tables(&self, rows: &[PagedRow], tokens: usize) -> Result<Tables> {
        // Size classes keep one long row from padding all the others to its length.
        let mut classes = BTreeMap::<_, Vec<&PagedRow>>::new();
        for row in rows {
            let (queries, keys) = (row.positions.len(), self.key_count(row));
            let class =
                (queries.next_power_of_two().ilog2().div_ceil(2), keys.max(1024).ilog2() / 2);
            classes.entry(class).or_default().push(row);
        }
        let (mut groups, mut results, mut next) = (vec![], vec![0; tokens], 0);
        let within_bound = classes
            .values()
            .flat_map(|rows| rows.chunks((MAX_GATHERED_KEYS / self.most_keys(rows)).max(1)));
        for rows in within_bound {
            let group = self.group(rows)?;
            for row in rows {
                let places = results[row.offset..][..row.positions.len()].iter_mut();
                places.zip(next..).for_each(|(place, result)| *place = result);
                next += group.queries.dim(1) as u32;
            }
            groups.push(group);
        }
        let written_slots =
            self.backend.upload(&Vec::from_iter(rows.iter().flat_map(PagedRow::written_slots)))?;
        Ok(Tables { written_slots, groups, results: self.backend.upload(&results)? })
    }

    /// The position of a row's gathered key number `index`. A row gathers any keys of the sink
    /// block before its queries' windows, and then the windows.
    fn key_at(&self, row: &PagedRow, index: usize) -> usize {
        let first = self.reach.first_visible(row.positions.start);
        let keeps_sink = self.reach.sink_block.map_or(0, |_| first.min(BLOCK_TOKENS));
        if index < keeps_sink { index } else { first + index - keeps_sink }
    }

    fn key_count(&self, row: &PagedRow) -> usize {
        let skipped = self.key_at(row, BLOCK_TOKENS) - BLOCK_TOKENS;
        row.positions.end - skipped
    }

    fn most_keys(&self, rows: &[&PagedRow]) -> usize {
        rows.iter().map(|row| self.key_count(row)).max().unwrap_or(1).next_multiple_of(KEY_PADDING)
    }

    fn group(&self, rows: &[&PagedRow]) -> Result<Group> {
        let queries = rows.iter().map(|row| row.positions.len()).max().unwrap_or(1);
        let keys = self.most_keys(rows);
        let table = |width: usize, entry: &dyn Fn(&PagedRow, usize) -> usize| -> Result<Array> {
            let entries =
                rows.iter().flat_map(|row| (0..width).map(|index| entry(row, index) as u32));
            Ok(self
                .backend
                .upload(&entries.collect::<Vec<_>>())?
                .reshape(&dims([rows.len(), width]))?)
        };
        let query_at =
            |row: &PagedRow, index: usize| (row.positions.start + index).min(row.positions.end - 1);
        let key_at = |row: &PagedRow, index: usize| self.key_at(row, index);

        let last = table(queries, &|row, index| row.last_visible(query_at(row, index)))?;
        let last = last.expand_dims_axes(&[1, 3])?;
        let key = table(keys, &key_at)?.expand_dims_axes(&[1, 2])?;
        let is_within = |reach: AttentionWindow| -> Result<Array> {
            let first = table(queries, &|row, index| reach.first_visible(query_at(row, index)))?;
            Ok(key.ge(first.expand_dims_axes(&[1, 3])?)?)
        };
        let mut within = is_within(self.reach)?;
        if self.reach.sink_block.is_some() {
            let is_sink_block = key.lt(Array::from_int(BLOCK_TOKENS as i32))?;
            within = ops::select(is_sink_block, is_within(self.reach.of_first_block())?, within)?;
        }
        Ok(Group {
            queries: table(queries, &|row, index| row.token(query_at(row, index)))?,
            slots: table(keys, &|row, index| {
                row.slot(key_at(row, index).min(row.positions.end - 1)) as usize
            })?,
            visible: key.le(last)?.logical_and(within)?,
        })
    }

    /// `[rows * queries, heads * value_dim]`.
    fn attend(&self, queries: &Array, storage: &Array, group: &Group) -> Result<Array> {
        let queries = queries.take_axis(&group.queries, 0)?.swap_axes(1, 2)?;
        let stored = storage.take_axis(&group.slots, 0)?;
        let stored = stored.split_at_indices(&dims([self.keys.width(self.spec.head_dim)]), 3)?;
        let mut keys = self.keys.decode(&stored[0], queries.dtype())?;
        let values = self.values.decode(&stored[1], queries.dtype())?;
        if self.spec.latent.is_some() {
            keys = ops::concatenate(&[&keys, &values], 3)?;
        }
        let (keys, values) = (&keys.swap_axes(1, 2)?, &values.swap_axes(1, 2)?);
        let attended = match self.spec.softcap {
            Some(cap) => self.attend_capped(&queries, keys, values, &group.visible, cap)?,
            None => {
                let (scale, sinks) = (self.spec.scale, self.sinks.as_ref());
                fast::scaled_dot_product_attention(
                    queries,
                    keys,
                    values,
                    scale,
                    &group.visible,
                    sinks,
                )?
            }
        };
        Ok(attended
            .swap_axes(1, 2)?
            .reshape(&[-1, (self.spec.heads * self.spec.value_dim()) as i32])?)
    }

    /// Attention with soft-capped scores, which MLX's fused attention does not support.
    fn attend_capped(
        &self,
        queries: &Array,
        keys: &Array,
        values: &Array,
        visible: &Array,
        cap: f32,
    ) -> Result<Array> {
        let for_each_head =
            |kv: &Array| ops::repeat_axis::<f32>(kv.clone(), self.spec.group() as i32, 1);
        let scores = queries.matmul(for_each_head(keys)?.swap_axes(2, 3)?)?;
        let scores = ops::tanh(scores.multiply(Array::from_f32(self.spec.scale / cap))?)?;
        let scores = scores.multiply(Array::from_f32(cap))?;
        let scores = ops::select(visible, scores, Array::from_f32(f32::NEG_INFINITY))?;
        let mut total = scores.logsumexp_axis(3, true)?;
        if let Some(sinks) = &self.sinks {
            total = ops::logaddexp(total, sinks.reshape(&[-1, 1, 1])?)?;
        }
        let weights = scores.subtract(total)?.exp()?.as_dtype(values.dtype())?;
        Ok(weights.matmul(for_each_head(values)?)?)
    }
}

impl Stateful for Gathered {
    fn kind(&self) -> StateKind {
        self.reach.kind()
    }

    fn unit_bytes(&self) -> usize {
        self.backend.block_bytes(&self.spec)
    }

    fn new_slab(&self, blocks: usize) -> Result<Slab> {
        let width = self.keys.width(self.spec.head_dim) + self.values.width(self.spec.value_dim());
        let shape = dims([blocks * BLOCK_TOKENS, self.spec.kv_heads, width]);
        self.backend.slab(blocks, &shape, self.keys.dtype())
    }

    fn copy_blocks(&self, copies: &[BlockCopy], slab: &mut Slab) -> Result<()> {
        let (pairs, size) = (checked_pairs(copies, slab)?, BLOCK_TOKENS as u32);
        let slots = |side: usize| {
            let slots = pairs.iter().flat_map(|pair| pair[side] * size..(pair[side] + 1) * size);
            self.backend.upload(&Vec::from_iter(slots))
        };
        let copied = slab.storage.take_axis(slots(0)?, 0)?;
        slab.replace_rows(&slots(1)?, &copied)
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
        let tables = batch.tables((slab.pool, self.reach), || self.tables(rows, batch.tokens()))?;
        let (spec, [_, keys, values, tails, _]) = (&self.spec, self.spec.columns());
        let parts = qkv.split_at_indices(&dims([keys, values, tails]), 1)?;
        let normed_heads = |index: usize, dim: usize| -> Result<Array> {
            let heads = parts[index].reshape(&[qkv.dim(0), -1, dim as i32])?;
            let (Some(weight), Some(norms)) = (&self.head_norms[index], &spec.head_norms) else {
                return Ok(heads);
            };
            Ok(fast::rms_norm(&heads, Some(weight), norms.eps)?.as_dtype(qkv.dtype())?)
        };

        let mut queries =
            self.keys.hadamard(&rotate(&normed_heads(0, spec.head_dim)?, rotations)?)?;
        if let Some(latent) = spec.latent {
            let tails = parts[3].reshape(&dims([batch.tokens(), spec.heads, latent]))?;
            queries = ops::concatenate(&[queries, self.values.hadamard(&tails)?], 2)?;
        }

        if !spec.shares_kv {
            let stored = [
                self.keys.encode(&rotate(&normed_heads(1, spec.head_dim)?, rotations)?)?,
                self.values.encode(&normed_heads(2, spec.value_dim())?)?,
            ];
            let stored = ops::concatenate(&stored, 2)?.try_index(..tables.written_slots.dim(0))?;
            let stored = stored.expand_dims(1)?;
            slab.storage = scatter_single(&slab.storage, &tables.written_slots, stored, 0)?;
        }

        let (mut attended, mut gathered) = (Vec::new(), 0);
        for group in &tables.groups {
            gathered += group.slots.size();
            if gathered > MAX_GATHERED_KEYS {
                transforms::eval(&attended)?;
                gathered = group.slots.size();
            }
            attended.push(self.attend(&queries, &slab.storage, group)?);
        }
        self.values.hadamard(&ops::concatenate(&attended, 0)?.take_axis(&tables.results, 0)?)
    }
}

/// Applies RoPE, pairing element `i` of each head with element `i + frequencies`.
fn rotate(heads: &Array, rotations: &Array) -> Result<Array> {
    let (frequencies, turn) = (rotations.dim(2), rotations.split_equal(2, 1)?);
    let (cos, sin) = (&turn[0], &turn[1]);
    let mut parts =
        heads.as_dtype(Dtype::Float32)?.split_at_indices(&[frequencies, 2 * frequencies], 2)?;
    let (x, y) = (parts[0].clone(), parts[1].clone());
    parts[0] = x.multiply(cos)?.subtract(y.multiply(sin)?)?;
    parts[1] = y.multiply(cos)?.add(x.multiply(sin)?)?;
    Ok(ops::concatenate(&parts, 2)?.as_dtype(heads.dtype())?)
}
