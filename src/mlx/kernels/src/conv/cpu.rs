use std::sync::Arc;

use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::{ConvForm, ConvKernel, ConvSpec};
use crate::batch::RecurrentRow;
use crate::cpu::{Disjoint, Workers, math, node, vectorized};
use crate::slab::FENCE;
use crate::tensor::dims;
use crate::{Batch, Slab};

const PIECE_CHANNELS: usize = 512;

#[derive(Clone)]
pub struct Rows {
    pub spec: Arc<ConvSpec>,
    pub workers: Arc<Workers>,
    pub room: usize,
}

impl ConvKernel for Rows {
    fn apply(&self, input: &Array, batch: &Batch, slab: &mut Slab) -> Result<Array> {
        let Self { spec, workers, room } = self.clone();
        let rows = batch.recurrent_rows(slab, room)?.clone();
        let (shape, columns) = (dims([batch.tokens(), spec.channels]), input.dim(1) as usize);
        let [output, fence] = node(
            [input, &slab.storage, slab.fence()],
            [(&shape, Dtype::Float32), FENCE],
            move |[input, storage, _], [output, _]| {
                // SAFETY: this kernel holds the slab's fence.
                let states = Disjoint::new(bytemuck::cast_slice_mut(unsafe { storage.update() }));
                let job = Job {
                    spec: &spec,
                    input: input.read(),
                    columns,
                    room,
                    states,
                    output: Disjoint::new(output.write()),
                };
                let across = spec.channels.div_ceil(PIECE_CHANNELS);
                workers.run(rows.len() * across, |piece| {
                    vectorized!(|_simd| job
                        .convolve(&rows[piece / across], piece % across * PIECE_CHANNELS));
                });
            },
        )?;
        slab.fence = Some(fence);
        Ok(output)
    }
}

struct Job<'a> {
    spec: &'a ConvSpec,
    input: &'a [f32],
    columns: usize,
    room: usize,
    states: Disjoint<'a, f32>,
    output: Disjoint<'a, f32>,
}

impl Job<'_> {
    /// Convolves one row's channels from `first` on.
    #[inline(always)]
    fn convolve(&self, row: &RecurrentRow, first: usize) {
        let (channels, taps, form) = (self.spec.channels, self.spec.taps(), self.spec.form);
        let width = PIECE_CHANNELS.min(channels - first);
        let line = |index: usize| index * channels + first..index * channels + first + width;
        let state_line = |slot: u32, age: usize| line(slot as usize * (taps - 1 + self.room) + age);
        let keep = |age: usize, input: &[f32]| {
            // SAFETY: `Batch::new` has checked that this row alone uses the slot.
            unsafe { self.states.part(state_line(row.to, age)) }.copy_from_slice(input);
        };

        // A ring buffer of the last inputs. The row's token `n` goes to line
        // `(n + taps - 1) % taps`.
        let mut ring = vec![0.0; taps * width];
        if let Some(from) = row.from {
            for (age, kept) in ring.chunks_mut(width).take(taps - 1).enumerate() {
                // SAFETY: `Batch::new` has checked that no other row writes this slot.
                kept.copy_from_slice(unsafe {
                    self.states.read(state_line(from, row.replayed + age))
                });
            }
        }
        for (n, token) in row.tokens.clone().enumerate() {
            let part = |index: usize| {
                &self.input[token * self.columns + index * channels + first..][..width]
            };
            let newest = &mut ring[(n + taps - 1) % taps * width..][..width];
            newest.copy_from_slice(part(0));
            if form == ConvForm::Gated {
                newest.iter_mut().zip(part(2)).for_each(|(b, x)| *b *= x);
            }
            match n.checked_sub(row.non_draft_tokens()) {
                Some(draft_index) => keep(taps - 1 + draft_index, newest),
                None if n + 1 == row.non_draft_tokens() => {
                    for age in 0..taps - 1 {
                        keep(age, &ring[(n + 1 + age) % taps * width..][..width]);
                    }
                }
                None => {}
            }

            // SAFETY: each pair of a token and a channel is in one piece.
            let output = unsafe { self.output.part(line(token)) };
            output.copy_from_slice(&self.spec.bias[line(0)]);
            for tap in 0..taps {
                let inputs = &ring[(n + tap) % taps * width..][..width];
                for ((y, x), weight) in
                    output.iter_mut().zip(inputs).zip(&self.spec.weights[line(tap)])
                {
                    *y += x * weight;
                }
            }
            match form {
                ConvForm::Silu => {
                    for y in output {
                        *y = math::silu(*y);
                    }
                }
                ConvForm::Gated => output.iter_mut().zip(part(1)).for_each(|(y, c)| *y *= c),
            }
        }
    }
}
