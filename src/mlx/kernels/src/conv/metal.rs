use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::portable::Windows;
use super::{ConvForm, ConvKernel, ConvSpec};
use crate::batch::RecurrentRow;
use crate::check::recurrent::self_check_conv;
use crate::metal::{Kernel, LANES, Source, table};
use crate::tensor::dims;
use crate::{Backend, Batch, Slab};

const SOURCE: Source<5, 2> = Source {
    name: "convolution",
    header: "",
    body: include_str!("convolve.metal"),
    inputs: ["input", "weights", "bias", "lines", "slab"],
    outputs: ["output", "kept"],
};

pub struct ByChannel {
    portable: Windows,
    kernel: Kernel<5, 2>,
}

struct Tables {
    lines: Array,
    written_slots: Array,
}

impl ByChannel {
    pub fn new(backend: &Backend, spec: ConvSpec) -> Result<Self> {
        let sizes = [
            ("CHANNELS", spec.channels),
            ("TAPS", spec.taps()),
            ("IS_GATED", usize::from(spec.form == ConvForm::Gated)),
        ];
        let kernel = Kernel::new(backend, SOURCE, &[], &sizes)?;
        Ok(Self { portable: Windows::new(backend, spec)?, kernel })
    }

    fn tables(&self, rows: &[RecurrentRow], tokens: usize) -> Result<Tables> {
        let (backend, in_slot) = (&self.portable.backend, self.portable.lines_in_slot() as u32);
        let first_input = rows.len() as u32 * in_slot;
        // The kernel reads the slab itself, where the portable version has a copy of the states.
        let line = |place: u32| match place.checked_sub(first_input) {
            Some(token) => token,
            None => match rows[(place / in_slot) as usize].from {
                Some(slot) => (-2 - (slot * in_slot + place % in_slot) as i32) as u32,
                None => -1_i32 as u32,
            },
        };
        let lines = self.portable.places(rows, tokens).concat().into_iter().map(line);
        let written_slots = backend.upload(&Vec::from_iter(rows.iter().map(|row| row.to)))?;
        Ok(Tables { lines: table(backend, lines.collect())?, written_slots })
    }
}

impl ConvKernel for ByChannel {
    fn apply(&self, input: &Array, batch: &Batch, slab: &mut Slab) -> Result<Array> {
        let Windows { backend, weights, bias, form, .. } = &self.portable;
        let [taps, channels] = [0, 1].map(|axis| weights.dim(axis) as usize);
        if !self.kernel.is_usable(|context| self_check_conv(context, (channels, taps, *form))) {
            return self.portable.apply(input, batch, slab);
        }
        let (rows, tokens) = (batch.recurrent_rows(slab, backend.draft_room)?, batch.tokens());
        let tables = batch.tables(taps, || self.tables(rows, tokens))?;
        let in_slot = self.portable.lines_in_slot();
        let [output, kept] = self.kernel.launch(
            [channels.div_ceil(LANES), tokens + rows.len() * in_slot],
            [input, weights, bias, &tables.lines, &slab.storage],
            [
                (&dims([tokens, channels]), backend.activations()),
                (&dims([rows.len(), in_slot, channels]), Dtype::Float32),
            ],
        )?;
        slab.replace_rows(&tables.written_slots, &kept)?;
        Ok(output)
    }
}
