//! How the portable recurrent operations read and write their rows' slots.

use anyhow::Result;
use mlx_rs::{Array, ops};

use crate::batch::RecurrentRow;
use crate::{Backend, Slab};

pub struct Slots {
    from: Array,
    has_state: Array,
    to: Array,
}

impl Slots {
    pub fn new(backend: &Backend, rows: &[RecurrentRow]) -> Result<Self> {
        let column = |entry: fn(&RecurrentRow) -> u32| {
            backend.upload(&Vec::from_iter(rows.iter().map(entry)))
        };
        Ok(Self {
            from: column(|row| row.from.unwrap_or(row.to))?,
            has_state: column(|row| row.from.is_some().into())?,
            to: column(|row| row.to)?,
        })
    }

    /// A state for each row. A new sequence gets zeros, whatever its slot held.
    pub fn read(&self, slab: &Slab) -> Result<Array> {
        let mut column = vec![1; slab.storage.ndim()];
        column[0] = -1;
        let stored = slab.storage.take_axis(&self.from, 0)?;
        Ok(ops::select(self.has_state.reshape(&column)?, stored, Array::from_f32(0.0))?)
    }

    pub fn write(&self, slab: &mut Slab, states: &Array) -> Result<()> {
        slab.replace_rows(&self.to, states)
    }
}
