//! One kernel prepares a step's heads for the slab, and another attends short rows straight from it.
//! Prompts stay on MLX's attention, which has the matrix units.

mod decode;
mod store;

use anyhow::Result;
use decode::{Decode, Pieces};
use mlx_rs::{Array, ops};
use slabserve_core::{BlockCopy, StateKind};
use store::Store;

use super::portable::{Gathered, Groups};
use super::{Attention, AttentionSpec};
use crate::batch::PagedRow;
use crate::check::CheckContext;
use crate::check::attention::self_check;
use crate::{Backend, Batch, Slab, Stateful};

/// Each token of a short row reads the row's keys again. This covers a usual draft.
const MAX_SHORT_ROW: usize = 9;

pub struct Paged {
    portable: Gathered,
    store: Store,
    decode: Decode,
}

struct Tables {
    short: Option<Pieces>,
    long: Groups,
}

impl Paged {
    pub fn new(backend: &Backend, spec: AttentionSpec) -> Result<Self> {
        Ok(Self {
            store: Store::new(backend, &spec)?,
            decode: Decode::new(backend, &spec)?,
            portable: Gathered::new(backend, spec)?,
        })
    }

    fn tables(&self, rows: &[PagedRow], longest_short: usize, tokens: usize) -> Result<Tables> {
        let Gathered { backend, layout, .. } = &self.portable;
        let (short, long): (Vec<_>, Vec<_>) =
            rows.iter().partition(|row| row.positions.len() <= longest_short);
        let order = short.iter().flat_map(|row| row.offset..row.token(row.positions.end));
        let pieces = (!short.is_empty()).then(|| Pieces::new(backend, layout.window, &short));
        Ok(Tables {
            short: pieces.transpose()?,
            long: layout.groups(backend, long, order.map(|it| it as u32).collect(), tokens)?,
        })
    }
}

impl Stateful for Paged {
    fn kind(&self) -> StateKind {
        self.portable.kind()
    }

    fn unit_bytes(&self) -> usize {
        self.portable.unit_bytes()
    }

    fn new_slab(&self, blocks: usize) -> Result<Slab> {
        self.portable.new_slab(blocks)
    }

    fn copy_blocks(&self, copies: &[BlockCopy], slab: &mut Slab) -> Result<()> {
        self.portable.copy_blocks(copies, slab)
    }
}

impl Attention for Paged {
    fn apply(
        &self,
        qkv: &Array,
        rotations: &Array,
        batch: &Batch,
        slab: &mut Slab,
    ) -> Result<Array> {
        let (portable, rows) = (&self.portable, batch.paged_rows(slab, self.kind())?);
        let case = |context: &mut CheckContext| self_check(context, &portable.spec);
        let longest_short = if self.decode.attend.is_usable(case) { MAX_SHORT_ROW } else { 0 };
        let tables = batch.tables((slab.pool, portable.layout, longest_short), || {
            self.tables(rows, longest_short, batch.tokens())
        })?;
        let queries = if self.store.kernel.is_usable(case) {
            self.store.apply(portable, qkv, rotations, batch, slab)?
        } else {
            portable.store(qkv, rotations, batch, slab)?
        };

        let mut attended = Vec::new();
        if let Some(pieces) = &tables.short {
            attended.push(self.decode.apply(&portable.spec, &queries, pieces, slab)?);
        }
        attended.extend(portable.attend(&queries, slab, &tables.long.groups)?);
        portable.finish(&ops::concatenate(&attended, 0)?, &tables.long, slab)
    }
}

/// The template parameters that the kernels share. `BITS` is zero for floats.
fn sizes(backend: &Backend, spec: &AttentionSpec) -> Vec<(&'static str, usize)> {
    let codes = backend.kv().format.codes();
    vec![
        ("HEADS", spec.heads),
        ("HEAD_DIM", spec.head_dim),
        ("VALUE_DIM", spec.value_dim()),
        ("QUERY_DIM", spec.query_dim()),
        ("BITS", codes.map_or(0, |codes| codes.bits)),
        ("IS_FP8", codes.map_or(0, |codes| codes.is_fp8.into())),
    ]
}
