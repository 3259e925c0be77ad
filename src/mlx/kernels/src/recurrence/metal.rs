use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::portable::Grouped;
use super::{LENGTH_EPS, RecurrenceKernel, RecurrenceSpec, Rule};
use crate::batch::RecurrentRow;
use crate::check::recurrent::self_check_recurrence;
use crate::metal::{Kernel, Source, float_table, table};
use crate::tensor::dims;
use crate::{Backend, Batch, Slab};

const SOURCE: Source<5, 2> = Source {
    name: "recurrence",
    header: "",
    body: include_str!("columns.metal"),
    inputs: ["qkv", "controls", "settings", "rows", "slab"],
    outputs: ["output", "stored"],
};

/// A unit's columns share the work on each token's query, key and gates.
const MAX_COLUMNS: usize = 4;

pub struct Columns {
    backend: Backend,
    spec: RecurrenceSpec,
    portable: Grouped,
    kernel: Kernel<5, 2>,
    settings: Array,
}

struct Tables {
    rows: Array,
    written_slots: Array,
    /// How many floats of each head the step writes: its matrix, and the longest draft's notes.
    written_floats: usize,
}

impl Columns {
    pub fn new(backend: &Backend, spec: RecurrenceSpec) -> Result<Self> {
        let sizes = [
            ("HEADS", spec.heads.len()),
            ("KEY_HEADS", spec.key_heads),
            ("KEY_DIM", spec.key_dim),
            ("VALUE_DIM", spec.value_dim),
            ("COLUMNS", columns(&spec)),
            ("IS_DELTA", usize::from(spec.rule == Rule::GatedDelta)),
        ];
        let settings = [&spec.step_limits[..], &[LENGTH_EPS], bytemuck::cast_slice(&spec.heads)];
        Ok(Self {
            backend: backend.clone(),
            portable: Grouped::new(backend, spec.clone())?,
            kernel: Kernel::new(backend, SOURCE, &[], &sizes)?,
            settings: float_table(backend, settings.concat())?,
            spec,
        })
    }

    fn tables(&self, rows: &[RecurrentRow]) -> Result<Tables> {
        let notes = rows.iter().map(|row| row.drafted).max().unwrap_or(0);
        let written_floats =
            self.spec.key_dim * self.spec.value_dim + notes * self.spec.note_floats();
        let words = rows.iter().flat_map(|row| {
            let mut words = row.words();
            words[6] = written_floats as u32;
            words
        });
        Ok(Tables {
            rows: table(&self.backend, words.collect())?,
            written_slots: self.backend.upload(&Vec::from_iter(rows.iter().map(|row| row.to)))?,
            written_floats,
        })
    }
}

impl RecurrenceKernel for Columns {
    fn head_floats(&self) -> usize {
        self.portable.head_floats()
    }

    fn apply(
        &self,
        controls: &Array,
        qkv: &Array,
        batch: &Batch,
        slab: &mut Slab,
    ) -> Result<Array> {
        let (spec, heads) = (&self.spec, self.spec.heads.len());
        let shape = [heads, spec.key_heads, spec.key_dim, spec.value_dim];
        if !self.kernel.is_usable(|context| self_check_recurrence(context, spec.rule, shape)) {
            return self.portable.apply(controls, qkv, batch, slab);
        }
        let rows = batch.recurrent_rows(slab, self.backend.draft_room)?;
        let tables = batch.tables([spec.key_dim, spec.value_dim], || self.tables(rows))?;
        let [output, stored] = self.kernel.launch(
            [spec.value_dim / columns(spec), rows.len() * heads],
            [qkv, controls, &self.settings, &tables.rows, &slab.storage],
            [
                (&dims([batch.tokens(), spec.output_width()]), self.backend.activations()),
                (&dims([rows.len(), heads, tables.written_floats]), Dtype::Float32),
            ],
        )?;
        slab.replace_rows(&tables.written_slots, &stored)?;
        Ok(output)
    }
}

fn columns(spec: &RecurrenceSpec) -> usize {
    (1 << spec.value_dim.trailing_zeros()).min(MAX_COLUMNS)
}
