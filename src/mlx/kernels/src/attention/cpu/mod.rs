//! Keys and values are kept as matmul panels, so both products of attention use its inner loop.
//!
//! Even the current chunk is read back from the slab, and every sum runs over absolute positions,
//! so a token's result does not depend on how its prompt was cut.

mod attend;
mod store;

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use mlx_rs::{Array, Dtype};
use slabserve_scheduler::BLOCK_TOKENS;

use super::slab::TICKET;
use super::{Attention, AttentionSpec, Slab};
use crate::Batch;
use crate::cpu::{CACHE_LINE, PANEL, Stored, Workers, node};
use crate::tensor::dims;

const _: () = assert!(BLOCK_TOKENS == PANEL, "a block's keys make one panel");

pub struct Paged<W>(Arc<Layer<W>>);

/// A page is one KV head of one block: keys as `[head_dim][token]`, then values as
/// `[head_dim / PANEL][token][PANEL]`.
struct Layer<W> {
    spec: AttentionSpec,
    workers: Arc<Workers>,
    stored: PhantomData<W>,
}

impl<W: Stored> Paged<W> {
    pub fn new(spec: AttentionSpec, workers: Arc<Workers>) -> Self {
        Self(Arc::new(Layer { spec, workers, stored: PhantomData }))
    }
}

impl<W> Layer<W> {
    /// In panel rows.
    fn page_len(&self) -> usize {
        self.spec.head_dim + self.spec.head_dim.next_multiple_of(PANEL)
    }

    #[inline(always)]
    fn page(&self, block: u32, kv_head: usize) -> Range<usize> {
        let start = (block as usize * self.spec.kv_heads + kv_head) * self.page_len();
        start..start + self.page_len()
    }
}

impl<W: Stored> Attention for Paged<W> {
    fn block_bytes(&self) -> usize {
        self.0.spec.kv_heads * self.0.page_len() * size_of::<[W; PANEL]>()
    }

    /// Nothing is written, so the system commits a page only when a sequence reaches it.
    fn new_slab(&self, blocks: usize) -> Result<Slab> {
        let shape = dims([blocks + 1, self.block_bytes()]); // One more leaves room to align.
        let [storage] = node([], [(&shape, Dtype::Uint8)], |[], [_]| ())?;
        Slab::new(storage, blocks)
    }

    fn apply(
        &self,
        qkv: &Array,
        rotations: &Array,
        batch: &Batch,
        slab: &mut Slab,
    ) -> Result<Array> {
        slab.ensure_holds(batch)?;
        let (layer, rows, tokens) = (self.0.clone(), batch.rows().clone(), batch.tokens());
        let shape = dims([tokens, layer.spec.heads * layer.spec.head_dim]);
        let bytes = batch.blocks_needed() * self.block_bytes();
        let [attended, ticket] = node(
            [qkv, rotations, &slab.storage, slab.ticket()],
            [(&shape, Dtype::Float32), TICKET],
            move |[qkv, rotations, storage, _], [attended, _]| {
                // SAFETY: this kernel holds the slab's ticket.
                let storage = unsafe { storage.update() };
                let aligned = storage.as_ptr().align_offset(CACHE_LINE);
                let pages = bytemuck::cast_slice_mut(&mut storage[aligned..][..bytes]);
                // Each query waits where its result will go.
                let heads = attended.write();
                layer.store(&rows, qkv.read(), rotations.read(), pages, heads);
                layer.attend(&rows, pages, heads);
            },
        )?;
        slab.ticket = Some(ticket);
        Ok(attended)
    }
}
