//! How the portable recurrent operations read and write their rows' slots.

use anyhow::Result;
use mlx_rs::{Array, ops};

use crate::batch::RecurrentRow;
use crate::{Backend, Slab};

pub struct Slots {
    from: Array,
    /// `[rows, 1, 1]`, unless every row has a state.
    has_state: Option<Array>,
    to: Array,
}

impl Slots {
    pub fn new(backend: &Backend, rows: &[RecurrentRow]) -> Result<Self> {
        let column = |entry: fn(&RecurrentRow) -> u32| {
            backend.upload_indices(&Vec::from_iter(rows.iter().map(entry)))
        };
        let mut has_state = None;
        if rows.iter().any(|row| row.from.is_none()) {
            has_state = Some(column(|row| row.from.is_some().into())?.reshape(&[-1, 1, 1])?);
        }
        Ok(Self {
            from: column(|row| row.from.unwrap_or(row.to))?,
            has_state,
            to: column(|row| row.to)?,
        })
    }

    /// A state for each row. A new sequence gets zeros, whatever its slot held.
    pub fn read(&self, slab: &Slab) -> Result<Array> {
        let stored = slab.read_rows(&self.from)?;
        let Some(has_state) = &self.has_state else { return Ok(stored) };
        Ok(ops::select(has_state, stored, Array::from_f32(0.0))?)
    }

    /// `states` must be computed from what was read, which orders the write after the read.
    pub fn write(&self, slab: &mut Slab, states: &Array) -> Result<()> {
        slab.replace_rows(&self.to, states)
    }
}
