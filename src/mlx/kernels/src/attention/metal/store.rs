//! Head norms, rotation and KV coding in one launch.

use anyhow::Result;
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, Dtype};

use crate::attention::format::hadamard_size;
use crate::attention::portable::Gathered;
use crate::batch::PagedRow;
use crate::metal::{Kernel, Source, float_table};
use crate::tensor::dims;
use crate::{AttentionSpec, Backend, Batch, HeadNorms, Slab, Stateful};

const SOURCE: Source<3, 2> = Source {
    name: "kv_store",
    header: include_str!("codes.metal"),
    body: include_str!("store.metal"),
    inputs: ["qkv", "rotations", "norms"],
    outputs: ["queries", "stored"],
};

pub struct Store {
    pub kernel: Kernel<3, 2>,
    norms: Array,
}

impl Store {
    pub fn new(backend: &Backend, spec: &AttentionSpec) -> Result<Self> {
        let (mut norms, mut norm_count) = (Vec::new(), 0);
        if let Some(HeadNorms { query, key, value, eps }) = &spec.head_norms {
            norms = [&[*eps][..], query, key, value.as_deref().unwrap_or(&[])].concat();
            norm_count = 2 + usize::from(value.is_some());
        }
        let is_coded = backend.kv().format.codes().is_some();
        let hadamard = |dim| if is_coded { hadamard_size(dim) } else { 1 };
        let mut sizes = super::sizes(backend, spec);
        sizes.extend([
            ("KV_HEADS", spec.stored_heads()),
            ("FREQUENCIES", spec.frequencies),
            ("NORMS", norm_count),
            ("KEY_HADAMARD", hadamard(spec.head_dim)),
            ("VALUE_HADAMARD", hadamard(spec.value_dim())),
        ]);
        let stored = if is_coded { Dtype::Uint8 } else { backend.float().dtype() };
        let kernel = Kernel::new(backend, SOURCE, &[("S", stored)], &sizes)?;
        Ok(Self { kernel, norms: float_table(backend, norms)? })
    }

    /// Does what [`Gathered::store`] does.
    pub fn apply(
        &self,
        portable: &Gathered,
        qkv: &Array,
        rotations: &Array,
        batch: &Batch,
        slab: &mut Slab,
    ) -> Result<Array> {
        let (Gathered { backend, spec, layout, .. }, tokens) = (portable, batch.tokens());
        let tails = spec.latent.map_or(0, |_| spec.heads);
        // An output cannot be empty.
        let vectors = (tokens * spec.stored_heads() * layout.parts).max(1);
        let [queries, stored] = self.kernel.launch(
            [spec.heads + 2 * spec.stored_heads() + tails, tokens],
            [qkv, rotations, &self.norms],
            [
                (&dims([tokens, spec.heads, spec.query_dim()]), backend.activations()),
                (&[vectors as i32, slab.storage.dim(1)], slab.storage.dtype()),
            ],
        )?;
        if !spec.shares_kv {
            let rows = batch.paged_rows(slab, portable.kind())?;
            let written = batch.tables((slab.pool, *layout), || {
                layout.vectors_of(backend, rows.iter().flat_map(PagedRow::written_slots))
            })?;
            slab.replace_rows(&written, &stored.try_index(..written.dim(0))?)?;
        }
        Ok(queries)
    }
}
