use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::{LENGTH_EPS, RecurrenceSpec, Rule, Version};
use crate::batch::RecurrentRow;
use crate::cuda::{Kernel, Source};
use crate::slab::TICKET;
use crate::tensor::dims;
use crate::{Backend, Batch, Slab};

const BLOCK_COLUMNS: usize = 32;

pub struct Columns {
    backend: Backend,
    spec: RecurrenceSpec,
    kernel: Kernel<6, 2>,
    heads: Array,
}

/// The last row first: prefill comes last in a batch, and its blocks take longest.
struct Table(Array);

impl Columns {
    pub fn new(backend: &Backend, spec: RecurrenceSpec) -> Result<Self> {
        let kernel = Kernel::new(Source {
            name: "recurrence",
            code: include_str!("cuda.cu"),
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
                format!("LEAST_STEP = {:e}", spec.step_limits[0]),
                format!("MOST_STEP = {:e}", spec.step_limits[1]),
                format!("LENGTH_EPS = {LENGTH_EPS:e}"),
            ],
            takes_width: true,
            resident_blocks: if spec.key_dim <= 128 { 4 } else { 1 },
            ..Source::default()
        })?;
        let heads = backend.vector(bytemuck::cast_slice(&spec.heads), Dtype::Float32)?;
        Ok(Self { backend: backend.clone(), spec, kernel, heads })
    }
}

impl Version for Columns {
    /// As `HEAD_FLOATS` in `cuda.cu`.
    fn head_floats(&self) -> usize {
        let (columns, keys) = (self.spec.value_dim, padded_keys(&self.spec));
        let notes = columns.div_ceil(BLOCK_COLUMNS) * self.backend.draft_room;
        columns * keys + notes * (keys + 2 * BLOCK_COLUMNS)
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
        let [output, ticket] = self.kernel.launch(
            [rows.len() * self.spec.heads.len() * self.spec.value_dim.div_ceil(BLOCK_COLUMNS), 1],
            [controls, qkv, &self.heads, table, &slab.storage, slab.ticket()],
            [(&dims([batch.tokens(), self.spec.output_width()]), qkv.dtype()), TICKET],
        )?;
        slab.ticket = Some(ticket);
        Ok(output)
    }
}

/// Eight lanes each take whole float4s of a column.
fn padded_keys(spec: &RecurrenceSpec) -> usize {
    spec.key_dim.next_multiple_of(32)
}
