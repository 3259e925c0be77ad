//! `tokens.cu` handles any step. `chunks.cu` is several times faster for prefill.

use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::{LENGTH_EPS, RecurrenceKernel, RecurrenceSpec, Rule};
use crate::batch::RecurrentRow;
use crate::cuda::{Card, Kernel, Source};
use crate::slab::FENCE;
use crate::tensor::dims;
use crate::{Backend, Batch, Float, Slab};

/// How many of a head's columns a block of each kernel takes.
const BLOCK_COLUMNS: usize = 32;
const CHUNKED_COLUMNS: usize = 64;

/// Longer keys would not fit in a warp's registers.
const MAX_CHUNKED_KEYS: usize = 128;
/// The chunked kernel slows decode rows, so a step needs this many further tokens to gain from it.
const LEAST_PREFILL: usize = 64;

pub struct Columns {
    backend: Backend,
    spec: RecurrenceSpec,
    by_token: Kernel<6, 2>,
    by_chunk: Option<Kernel<6, 2>>,
    heads: Array,
}

/// The rows in reverse order: prefill comes last in a batch, and its blocks take longest.
struct Table(Array);

impl Columns {
    pub fn new(backend: &Backend, spec: RecurrenceSpec) -> Result<Self> {
        let by_token = Source {
            name: "recurrence",
            code: concat!(include_str!("head.cuh"), include_str!("tokens.cu")),
            float: backend.float(),
            threads: 8 * BLOCK_COLUMNS,
            constants: &[
                format!("DELTA = {}", spec.rule == Rule::GatedDelta),
                format!("HEADS = {}", spec.heads.len()),
                format!("KEY_HEADS = {}", spec.key_heads),
                format!("KEY_DIM = {}", spec.key_dim),
                format!("PADDED_KEYS = {}", padded_keys(&spec)),
                format!("VALUE_DIM = {}", spec.value_dim),
                format!("DRAFT_ROOM = {}", backend.draft_room),
                format!("HEAD_FLOATS = {}", head_floats(&spec, backend.draft_room)),
                format!("IS_BF16 = {}", backend.float() == Float::Bf16),
                format!("LEAST_STEP = {:e}", spec.step_limits[0]),
                format!("MOST_STEP = {:e}", spec.step_limits[1]),
                format!("LENGTH_EPS = {LENGTH_EPS:e}"),
            ],
            takes_width: true,
            resident_blocks: if spec.key_dim <= 128 { 4 } else { 1 },
            ..Source::default()
        };
        let by_chunk = Source {
            name: "chunked_recurrence",
            code: concat!(
                include_str!("../../cuda/tensor_cores.cuh"),
                include_str!("head.cuh"),
                include_str!("chunks.cu")
            ),
            threads: 2 * CHUNKED_COLUMNS,
            resident_blocks: 2,
            ..by_token
        };
        // The chunked kernel needs bf16, because a state can exceed the range of f16.
        let suits_chunks = backend.float() == Float::Bf16
            && spec.key_dim <= MAX_CHUNKED_KEYS
            && spec.key_dim.is_multiple_of(8)
            && spec.value_dim.is_multiple_of(8)
            && Card::get()?.arch >= Card::AMPERE;
        Ok(Self {
            backend: backend.clone(),
            by_token: Kernel::new(by_token)?,
            by_chunk: suits_chunks.then(|| Kernel::new(by_chunk)).transpose()?,
            heads: backend.vector(bytemuck::cast_slice(&spec.heads), Dtype::Float32)?,
            spec,
        })
    }

    /// Picks the kernel, and says how many columns a block takes. The chunked one cannot
    /// run drafts.
    fn kernel_for(&self, rows: &[RecurrentRow]) -> (&Kernel<6, 2>, usize) {
        let is_prefill = rows.iter().map(|row| row.tokens.len() - 1).sum::<usize>()
            >= LEAST_PREFILL
            && rows.iter().all(|row| row.drafted == 0 && row.replayed == 0);
        match &self.by_chunk {
            Some(by_chunk) if is_prefill => (by_chunk, CHUNKED_COLUMNS),
            _ => (&self.by_token, BLOCK_COLUMNS),
        }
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
        let (kernel, columns) = self.kernel_for(rows);
        let [output, fence] = kernel.launch(
            [rows.len() * self.spec.heads.len() * self.spec.value_dim.div_ceil(columns), 1],
            [controls, qkv, &self.heads, table, &slab.storage, slab.fence()],
            [(&dims([batch.tokens(), self.spec.output_width()]), qkv.dtype()), FENCE],
        )?;
        slab.fence = Some(fence);
        Ok(output)
    }
}

/// The floats in a head's state and in the notes where `tokens.cu` records draft tokens.
fn head_floats(spec: &RecurrenceSpec, draft_room: usize) -> usize {
    let (columns, keys) = (spec.value_dim, padded_keys(spec));
    let notes = columns.div_ceil(BLOCK_COLUMNS) * draft_room;
    columns * keys + notes * (keys + 2 * BLOCK_COLUMNS)
}

/// The key size, padded so that eight lanes each take whole float4s of a column.
fn padded_keys(spec: &RecurrenceSpec) -> usize {
    spec.key_dim.next_multiple_of(32)
}
