//! Keys and values are kept as matmul panels, so both matmuls of attention use its inner loop.
//!
//! Even the current chunk is read back from the slab, and every sum runs over absolute positions,
//! so a token's result does not depend on how its prompt was chunked.

mod attend;
mod pages;
mod store;

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use mlx_rs::{Array, Dtype};
use pages::{Floats, Pages, QuantizedPages, Rows};
use slabserve_core::{BlockCopy, StateKind};

use super::{Attention, AttentionSpec, AttentionWindow, KvFormat, checked_pairs};
use crate::cpu::{Workers, aligned, node, with_stored};
use crate::slab::FENCE;
use crate::tensor::dims;
use crate::{Backend, Batch, Slab, Stateful};

struct Paged<P> {
    backend: Backend,
    layer: Arc<Layer<P>>,
}

struct Layer<P> {
    spec: AttentionSpec,
    window: AttentionWindow,
    pages: P,
    workers: Arc<Workers>,
}

#[derive(Clone, Copy)]
struct Inputs<'a> {
    qkv: &'a [f32],
    rotations: &'a [f32],
}

pub fn paged(backend: &Backend, spec: AttentionSpec, workers: Arc<Workers>) -> Box<dyn Attention> {
    let rows = Rows::of(&spec);
    match backend.kv().format {
        KvFormat::Float => with_stored!(backend.float(), |W| {
            Paged::boxed(backend, spec, Floats::<W>(rows, PhantomData), workers)
        }),
        KvFormat::Q8 => Paged::boxed(backend, spec, QuantizedPages::<8, false>(rows), workers),
        KvFormat::Fp8 => Paged::boxed(backend, spec, QuantizedPages::<8, true>(rows), workers),
        KvFormat::Q4 => Paged::boxed(backend, spec, QuantizedPages::<4, false>(rows), workers),
    }
}

impl<P: Pages> Paged<P> {
    fn boxed(
        backend: &Backend,
        spec: AttentionSpec,
        pages: P,
        workers: Arc<Workers>,
    ) -> Box<dyn Attention> {
        let layer = Layer { window: backend.window(&spec), spec, pages, workers };
        Box::new(Self { backend: backend.clone(), layer: Arc::new(layer) })
    }
}

impl<P: Pages> Layer<P> {
    /// The byte range of a page in the slab.
    #[inline(always)]
    fn page(&self, block: u32, kv_head: usize) -> Range<usize> {
        let start = (block as usize * self.spec.kv_heads + kv_head) * self.pages.page_bytes();
        start..start + self.pages.page_bytes()
    }
}

fn from_first_cache_line(storage: &mut [u8]) -> &mut [u8] {
    bytemuck::cast_slice_mut(aligned::<half::bf16>(storage))
}

impl<P: Pages> Stateful for Paged<P> {
    fn kind(&self) -> StateKind {
        self.layer.window.kind()
    }

    fn unit_bytes(&self) -> usize {
        self.layer.spec.kv_heads * self.layer.pages.page_bytes()
    }

    fn new_slab(&self, blocks: usize) -> Result<Slab> {
        // An extra block leaves room to align the slab to a cache line.
        self.backend.slab(blocks, &dims([blocks + 1, self.unit_bytes()]), Dtype::Uint8)
    }

    fn copy_blocks(&self, copies: &[BlockCopy], slab: &mut Slab) -> Result<()> {
        let (layer, pairs) = (self.layer.clone(), checked_pairs(copies, slab)?);
        let [fence] = node([&slab.storage, slab.fence()], [FENCE], move |[storage, _], _| {
            // SAFETY: this kernel holds the slab's fence.
            let pages = from_first_cache_line(unsafe { storage.update() });
            for [from, to] in pairs {
                pages.copy_within(
                    layer.page(from, 0).start..layer.page(from + 1, 0).start,
                    layer.page(to, 0).start,
                );
            }
        })?;
        slab.fence = Some(fence);
        Ok(())
    }
}

impl<P: Pages> Attention for Paged<P> {
    fn apply(
        &self,
        qkv: &Array,
        rotations: &Array,
        batch: &Batch,
        slab: &mut Slab,
    ) -> Result<Array> {
        let rows = batch.paged_rows(slab, self.kind())?.clone();
        let (layer, tokens) = (self.layer.clone(), batch.tokens());
        let shape = dims([tokens, layer.spec.heads * layer.spec.value_dim()]);

        let [attended, fence] = node(
            [qkv, rotations, &slab.storage, slab.fence()],
            [(&shape, Dtype::Float32), FENCE],
            move |[qkv, rotations, storage, _], [attended, _]| {
                // SAFETY: this kernel holds the slab's fence.
                let pages = from_first_cache_line(unsafe { storage.update() });
                let inputs = Inputs { qkv: qkv.read(), rotations: rotations.read() };
                if !layer.spec.shares_kv {
                    layer.store(&rows, inputs, pages);
                }
                layer.attend(&rows, inputs, pages, attended.write());
            },
        )?;
        slab.fence = Some(fence);
        Ok(attended)
    }
}
