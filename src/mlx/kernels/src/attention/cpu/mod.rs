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
use slabserve_scheduler::{BLOCK_TOKENS, BlockCopy, StateKind};

use super::{Attention, AttentionSpec, checked_pairs};
use crate::cpu::{PANEL, Stored, Workers, aligned, node};
use crate::slab::TICKET;
use crate::tensor::dims;
use crate::{Backend, Batch, Slab, Stateful};

const _: () = assert!(BLOCK_TOKENS == PANEL, "a block's keys make one panel");

pub struct Paged<W> {
    backend: Backend,
    layer: Arc<Layer<W>>,
}

/// A page is one KV head of one block: keys as `[head_dim][token]`, then values as
/// `[head_dim / PANEL][token][PANEL]`.
struct Layer<W> {
    spec: AttentionSpec,
    workers: Arc<Workers>,
    stored: PhantomData<W>,
}

impl<W: Stored> Paged<W> {
    pub fn new(backend: &Backend, spec: AttentionSpec, workers: Arc<Workers>) -> Self {
        Self {
            backend: backend.clone(),
            layer: Arc::new(Layer { spec, workers, stored: PhantomData }),
        }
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

impl<W: Stored> Stateful for Paged<W> {
    fn kind(&self) -> StateKind {
        self.layer.spec.kind()
    }

    fn unit_bytes(&self) -> usize {
        self.layer.spec.kv_heads * self.layer.page_len() * size_of::<[W; PANEL]>()
    }

    fn new_slab(&self, blocks: usize) -> Result<Slab> {
        // One more leaves room to align.
        self.backend.slab(blocks, &dims([blocks + 1, self.unit_bytes()]), Dtype::Uint8)
    }

    fn copy_blocks(&self, copies: &[BlockCopy], slab: &mut Slab) -> Result<()> {
        let (layer, pairs) = (self.layer.clone(), checked_pairs(copies, slab)?);
        let [ticket] = node([&slab.storage, slab.ticket()], [TICKET], move |[storage, _], _| {
            // SAFETY: this kernel holds the slab's ticket.
            let pages = aligned::<W>(unsafe { storage.update() });
            for [from, to] in pairs {
                pages.copy_within(
                    layer.page(from, 0).start..layer.page(from + 1, 0).start,
                    layer.page(to, 0).start,
                );
            }
        })?;
        slab.ticket = Some(ticket);
        Ok(())
    }
}

impl<W: Stored> Attention for Paged<W> {
    fn apply(
        &self,
        qkv: &Array,
        rotations: &Array,
        batch: &Batch,
        slab: &mut Slab,
    ) -> Result<Array> {
        let rows = batch.paged_rows(slab, self.kind())?.clone();
        let (layer, tokens) = (self.layer.clone(), batch.tokens());
        let shape = dims([tokens, layer.spec.heads * layer.spec.head_dim]);

        let [attended, ticket] = node(
            [qkv, rotations, &slab.storage, slab.ticket()],
            [(&shape, Dtype::Float32), TICKET],
            move |[qkv, rotations, storage, _], [attended, _]| {
                // SAFETY: this kernel holds the slab's ticket.
                let pages = aligned(unsafe { storage.update() });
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
