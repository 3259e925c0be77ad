//! Prefill runs token by token, as decode does, so a state has the same bits however it came about.

use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::{LENGTH_EPS, RecurrenceKernel, RecurrenceSpec, Rule};
use crate::batch::RecurrentRow;
use crate::cuda::{Kernel, Source};
use crate::slab::FENCE;
use crate::tensor::dims;
use crate::{Backend, Batch, Slab};

/// How many of a head's columns a block takes.
const BLOCK_COLUMNS: usize = 32;

pub struct Columns {
    backend: Backend,
    spec: RecurrenceSpec,
    kernel: Kernel<6, 2>,
    /// The same, for a step with a prompt. Its few long blocks must not share multiprocessors.
    prefill_kernel: Kernel<6, 2>,
    heads: Array,
}

/// The rows in reverse order: prefill comes last in a batch, and its blocks take longest.
struct Table(Array);

impl Columns {
    pub fn new(backend: &Backend, spec: RecurrenceSpec) -> Result<Self> {
        let source = Source {
            name: "recurrence",
            code: include_str!("cuda.cu"),
            float: backend.float(),
            threads: 4 * BLOCK_COLUMNS,
            constants: &[
                format!("DELTA = {}", spec.rule == Rule::GatedDelta),
                format!("HEADS = {}", spec.heads.len()),
                format!("KEY_HEADS = {}", spec.key_heads),
                format!("KEY_DIM = {}", spec.key_dim),
                format!("PADDED_KEYS = {}", padded_keys(&spec)),
                format!("VALUE_DIM = {}", spec.value_dim),
                format!("DRAFT_ROOM = {}", backend.draft_room),
                format!("HEAD_FLOATS = {}", head_floats(&spec, backend.draft_room)),
                format!("LEAST_STEP = {:e}", spec.step_limits[0]),
                format!("MOST_STEP = {:e}", spec.step_limits[1]),
                format!("LENGTH_EPS = {LENGTH_EPS:e}"),
            ],
            takes_width: true,
            starts_early: true,
            resident_blocks: if spec.key_dim <= 128 { 4 } else { 1 },
            ..Source::default()
        };
        Ok(Self {
            backend: backend.clone(),
            kernel: Kernel::new(source)?,
            prefill_kernel: Kernel::new(Source { starts_alone: true, ..source })?,
            heads: backend.vector(bytemuck::cast_slice(&spec.heads), Dtype::Float32)?,
            spec,
        })
    }
}

impl RecurrenceKernel for Columns {
    fn head_floats(&self) -> usize {
        head_floats(&self.spec, self.backend.draft_room)
    }

    fn apply(
        &self,
        controls: &Array,
        qkv: &Array,
        batch: &Batch,
        slab: &mut Slab,
    ) -> Result<Array> {
        let rows = batch.recurrent_rows(slab, self.backend.draft_room)?;
        let words = || Vec::from_iter(rows.iter().rev().flat_map(RecurrentRow::words));
        let Table(table) = &*batch.tables((), || self.backend.upload(&words()).map(Table))?;
        let is_prefill = rows.iter().any(|row| row.non_draft_tokens() > 1);
        let kernel = if is_prefill { &self.prefill_kernel } else { &self.kernel };
        let [output, fence] = kernel.launch(
            [rows.len() * self.spec.heads.len() * self.spec.value_dim.div_ceil(BLOCK_COLUMNS), 1],
            [controls, qkv, &self.heads, table, &slab.storage, slab.fence()],
            [(&dims([batch.tokens(), self.spec.output_width()]), qkv.dtype()), FENCE],
        )?;
        slab.fence = Some(fence);
        Ok(output)
    }
}

/// The floats in a head's state and in the notes where `cuda.cu` records draft tokens.
fn head_floats(spec: &RecurrenceSpec, draft_room: usize) -> usize {
    let (columns, keys) = (spec.value_dim, padded_keys(spec));
    let notes = columns.div_ceil(BLOCK_COLUMNS) * draft_room;
    columns * keys + notes * (keys + 2 * BLOCK_COLUMNS)
}

/// The key size, padded so that eight lanes each take whole float4s of a column.
fn padded_keys(spec: &RecurrenceSpec) -> usize {
    spec.key_dim.next_multiple_of(32)
}
