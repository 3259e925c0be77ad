//! Puts the rows' states before the step's inputs, and gathers each token's window from the two.

use anyhow::Result;
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, Dtype, ops};

use super::{ConvForm, ConvKernel, ConvSpec};
use crate::batch::RecurrentRow;
use crate::slots::Slots;
use crate::tensor::dims;
use crate::{Backend, Batch, Slab};

pub struct Windows {
    backend: Backend,
    weights: Array,
    bias: Array,
    form: ConvForm,
}

struct Tables {
    slots: Slots,
    /// `[tokens, taps]` and `[rows, lines of a slot]` of indices into the states and inputs.
    windows: Array,
    kept: Array,
}

impl Windows {
    pub fn new(backend: &Backend, spec: ConvSpec) -> Result<Self> {
        let weights = backend
            .vector(&spec.weights, Dtype::Float32)?
            .reshape(&dims([spec.taps(), spec.channels]))?;
        let bias = backend.vector(&spec.bias, Dtype::Float32)?;
        Ok(Self { backend: backend.clone(), weights, bias, form: spec.form })
    }

    fn tables(&self, rows: &[RecurrentRow], tokens: usize) -> Result<Tables> {
        let taps = self.weights.dim(0) as usize;
        let lines = taps - 1 + self.backend.draft_room;
        let (mut windows, mut kept) = (Vec::new(), Vec::new());
        for (index, row) in rows.iter().enumerate() {
            let state = (index * lines + row.replayed..).take(taps - 1);
            let inputs = row.tokens.clone().map(|token| rows.len() * lines + token);
            let history: Vec<_> = state.chain(inputs).map(|place| place as u32).collect();
            windows.extend(history.windows(taps).flatten());
            kept.extend(&history[row.non_draft_tokens()..]);
            kept.resize((index + 1) * lines, 0);
        }
        windows.resize(tokens * taps, 0);
        Ok(Tables {
            slots: Slots::new(&self.backend, rows)?,
            windows: self.backend.upload(&windows)?.reshape(&dims([tokens, taps]))?,
            kept: self.backend.upload(&kept)?.reshape(&dims([rows.len(), lines]))?,
        })
    }
}

impl ConvKernel for Windows {
    fn apply(&self, input: &Array, batch: &Batch, slab: &mut Slab) -> Result<Array> {
        let (rows, channels) =
            (batch.recurrent_rows(slab, self.backend.draft_room)?, self.bias.dim(0));
        let tables = batch.tables(self.weights.dim(0), || self.tables(rows, batch.tokens()))?;
        let part = |n: i32| {
            input.try_index((.., n * channels..(n + 1) * channels))?.as_dtype(Dtype::Float32)
        };
        let x = match self.form {
            ConvForm::Silu => part(0)?,
            ConvForm::Gated => part(0)?.multiply(part(2)?)?,
        };

        let history =
            ops::concatenate(&[tables.slots.read(slab)?.reshape(&[-1, channels])?, x], 0)?;
        tables.slots.write(slab, &history.take_axis(&tables.kept, 0)?)?;
        let products = history.take_axis(&tables.windows, 0)?.multiply(&self.weights)?;
        let y = products.sum_axis(1, false)?.add(&self.bias)?;
        let factor = match self.form {
            ConvForm::Silu => ops::sigmoid(&y)?,
            ConvForm::Gated => part(1)?,
        };
        Ok(y.multiply(factor)?.as_dtype(input.dtype())?)
    }
}
