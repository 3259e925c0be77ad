//! Puts the rows' states before the step's inputs, and gathers each token's window from the two.

use anyhow::Result;
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, Dtype, ops};

use super::{ConvForm, ConvKernel, ConvSpec};
use crate::batch::RecurrentRow;
use crate::fused::Fused;
use crate::selection::Selection;
use crate::slots::Slots;
use crate::tensor::dims;
use crate::{Backend, Batch, Slab};

pub struct Windows {
    pub backend: Backend,
    /// `[taps, channels]`.
    pub weights: Array,
    pub bias: Array,
    pub form: ConvForm,
    /// Takes the sums, the bias and the gates.
    activation: Fused<3>,
}

struct Tables {
    slots: Slots,
    windows: Selection,
    kept: Selection,
}

impl Windows {
    pub fn new(backend: &Backend, spec: ConvSpec) -> Result<Self> {
        let weights = backend
            .vector(&spec.weights, Dtype::Float32)?
            .reshape(&dims([spec.taps(), spec.channels]))?;
        let bias = backend.vector(&spec.bias, Dtype::Float32)?;
        let form = spec.form;
        let activation = backend.fused(move |[sums, bias, gates]| {
            let y = sums.add(bias)?;
            let factor = if form == ConvForm::Silu { ops::sigmoid(&y)? } else { gates.clone() };
            Ok(y.multiply(factor)?.as_dtype(gates.dtype())?)
        });
        Ok(Self { backend: backend.clone(), weights, bias, form, activation })
    }

    pub fn lines_in_slot(&self) -> usize {
        self.weights.dim(0) as usize - 1 + self.backend.draft_room
    }

    /// Among the lines of the rows' states and then of the inputs: each token's taps, and the lines
    /// that each row's slot keeps.
    pub fn places(&self, rows: &[RecurrentRow], tokens: usize) -> [Vec<u32>; 2] {
        let (taps, lines) = (self.weights.dim(0) as usize, self.lines_in_slot());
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
        [windows, kept]
    }

    fn tables(&self, rows: &[RecurrentRow], tokens: usize) -> Result<Tables> {
        let [windows, kept] = self.places(rows, tokens);
        Ok(Tables {
            slots: Slots::new(&self.backend, rows)?,
            windows: Selection::new(&self.backend, &windows)?,
            kept: Selection::new(&self.backend, &kept)?,
        })
    }
}

impl ConvKernel for Windows {
    fn apply(&self, input: &Array, batch: &Batch, slab: &mut Slab) -> Result<Array> {
        let (rows, channels) =
            (batch.recurrent_rows(slab, self.backend.draft_room)?, self.bias.dim(0));
        let tables = batch.tables(self.weights.dim(0), || self.tables(rows, batch.tokens()))?;
        let part = |n: i32| input.try_index((.., n * channels..(n + 1) * channels));
        let first = part(0)?;
        let mut x = first.as_dtype(Dtype::Float32)?;
        let mut gates = first;
        if self.form == ConvForm::Gated {
            (x, gates) = (x.multiply(part(2)?)?, part(1)?);
        }

        let states = tables.slots.read(slab)?;
        let history = ops::concatenate(&[states.reshape(&[-1, channels])?, x], 0)?;
        tables.slots.write(slab, &tables.kept.of(&history)?.reshape(states.shape())?)?;
        let windows = tables.windows.of(&history)?.reshape(&[input.dim(0), -1, channels])?;
        let sums = windows.multiply(&self.weights)?.sum_axis(1, false)?;
        self.activation.apply([&sums, &self.bias, &gates])
    }
}
