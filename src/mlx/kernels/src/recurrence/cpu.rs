//! The columns of a state never mix. So the state is kept as panels, and one panel at a time stays
//! in the L1 cache while all of a row's tokens pass over it.

use std::sync::Arc;

use anyhow::Result;
use mlx_rs::{Array, Dtype};
use pulp::Simd;

use super::{LENGTH_EPS, RecurrenceKernel, RecurrenceSpec, Rule};
use crate::batch::RecurrentRow;
use crate::cpu::{
    Disjoint, Lanes, PANEL, Prefetch, Workers, accumulate, aligned, math, node, widest,
};
use crate::slab::FENCE;
use crate::tensor::dims;
use crate::{Batch, Slab};

#[derive(Clone)]
pub struct ByPanel {
    pub spec: Arc<RecurrenceSpec>,
    pub workers: Arc<Workers>,
    pub room: usize,
}

type Line = [f32; PANEL];

/// The lines that a head takes: its panels, and then a note for each of `room` draft tokens.
fn head_lines(spec: &RecurrenceSpec, room: usize) -> usize {
    spec.value_panels() * spec.key_dim + room * note_lines(spec)
}

/// A note records one draft token: each panel's update, and then the decay and the key.
fn note_lines(spec: &RecurrenceSpec) -> usize {
    spec.value_panels() + (1 + spec.key_dim).div_ceil(PANEL)
}

impl RecurrenceKernel for ByPanel {
    fn head_floats(&self) -> usize {
        head_lines(&self.spec, self.room) * PANEL
    }

    fn apply(
        &self,
        controls: &Array,
        qkv: &Array,
        batch: &Batch,
        slab: &mut Slab,
    ) -> Result<Array> {
        let Self { spec, workers, room } = self.clone();
        let rows = batch.recurrent_rows(slab, room)?.clone();
        let (shape, control_width) =
            (dims([batch.tokens(), spec.output_width()]), controls.dim(1) as usize);
        let [output, fence] = node(
            [controls, qkv, &slab.storage, slab.fence()],
            [(&shape, Dtype::Float32), FENCE],
            move |[controls, qkv, storage, _], [output, _]| {
                let job = Job {
                    spec: &spec,
                    controls: controls.read(),
                    control_width,
                    room,
                    qkv: qkv.read(),
                    // SAFETY: this kernel holds the slab's fence.
                    states: Disjoint::new(aligned(unsafe { storage.update() })),
                    output: Disjoint::new(output.write()),
                };
                let heads = spec.heads.len();
                workers.run(rows.len() * heads, |piece| {
                    widest!(|simd| job.scan(
                        simd,
                        &rows[rows.len() - 1 - piece / heads],
                        piece % heads
                    ));
                });
            },
        )?;
        slab.fence = Some(fence);
        Ok(output)
    }
}

struct Job<'a> {
    spec: &'a RecurrenceSpec,
    controls: &'a [f32],
    control_width: usize,
    room: usize,
    qkv: &'a [f32],
    states: Disjoint<'a, Line>,
    output: Disjoint<'a, f32>,
}

/// What every panel of a head needs of one token.
struct Token<'a> {
    q: &'a [f32],
    k: &'a [f32],
    v: &'a [f32],
    /// The factors by which `q` and `k` are still to be multiplied.
    q_scale: f32,
    k_scale: f32,
    q_dot_k: f32,
    decay: f32,
    /// Beta for the delta rule, or the time step for the selective scan.
    gain: f32,
}

impl Job<'_> {
    #[inline(always)]
    fn scan<S: Simd>(&self, simd: S, row: &RecurrentRow, head: usize) {
        let spec = self.spec;
        let mut tokens = Vec::with_capacity(row.tokens.len());
        for token in row.tokens.clone() {
            tokens.push(self.token(token, head));
        }
        let recalls = if spec.rule == Rule::GatedDelta { 1.0 } else { 0.0 };
        let (panels, note_lines) = (spec.value_panels(), note_lines(spec));
        let lines = |slot: u32, first: usize, count: usize| {
            let start = (slot as usize * spec.heads.len() + head) * head_lines(spec, self.room);
            start + first..start + first + count
        };
        let notes_in = |slot, count| lines(slot, panels * spec.key_dim, count * note_lines);
        // SAFETY: `Batch::new` has checked that no other row writes this slot.
        let read_notes = |from| unsafe { self.states.read(notes_in(from, row.replayed)) }.to_vec();
        let accepted = row.from.map(read_notes).unwrap_or_default();
        // SAFETY: `Batch::new` has checked that this row alone uses the slot.
        let notes = unsafe { self.states.part(notes_in(row.to, row.drafted)) };
        for (note, token) in notes.chunks_mut(note_lines).zip(&tokens[1..]) {
            let rest = note[panels..].as_flattened_mut();
            rest[0] = token.decay;
            rest[1..=spec.key_dim].copy_from_slice(token.k);
        }
        let mut scratch = vec![Lanes::default(); if row.drafted > 0 { spec.key_dim } else { 0 }];

        for panel in 0..panels {
            let place = |slot: u32| lines(slot, panel * spec.key_dim, spec.key_dim);
            // SAFETY: `Batch::new` has checked that this row alone uses the slot.
            let state = unsafe { self.states.part(place(row.to)) };
            match row.from {
                None => state.fill([0.0; PANEL]),
                Some(from) if from == row.to => {}
                // SAFETY: `Batch::new` has checked that no row writes this slot.
                Some(from) => state.copy_from_slice(unsafe { self.states.read(place(from)) }),
            }
            for note in accepted.chunks(note_lines) {
                let rest = note[panels..].as_flattened();
                advance(simd, state, rest[0], &rest[1..], note[panel]);
            }

            let columns = panel * PANEL..spec.value_dim.min((panel + 1) * PANEL);
            for (n, token) in tokens.iter().enumerate() {
                let (draft_index, scratch) =
                    (n.checked_sub(row.non_draft_tokens()), bytemuck::cast_slice_mut(&mut scratch));
                if draft_index == Some(0) {
                    scratch.copy_from_slice(state);
                }
                let state = if draft_index.is_some() { scratch } else { &mut *state };
                // Both dot products use the old state, so that it is read once and written once.
                let mut sums = [[Lanes::default()]; 2];
                accumulate(
                    simd,
                    &mut sums,
                    [token.k, token.q],
                    [state],
                    [Prefetch::ahead_in(state)],
                );
                let [[of_k], [of_q]] = sums;
                let (mut v, mut update, mut output) = ([0.0; PANEL], [0.0; PANEL], [0.0; PANEL]);
                v[..columns.len()].copy_from_slice(&token.v[columns.clone()]);
                for c in 0..PANEL {
                    let u = token.gain * (v[c] - recalls * token.decay * token.k_scale * of_k.0[c]);
                    output[c] = token.decay * token.q_scale * of_q.0[c]
                        + token.q_dot_k * u
                        + spec.heads[head].skip * v[c];
                    update[c] = token.k_scale * u;
                }
                advance(simd, state, token.decay, token.k, update);
                if let Some(draft_index) = draft_index {
                    notes[draft_index * note_lines + panel] = update;
                }
                let index = row.tokens.start + n;
                let start = index * spec.output_width() + head * spec.value_dim + columns.start;
                // SAFETY: each pair of a token and a head is in one piece.
                unsafe { self.output.part(start..start + columns.len()) }
                    .copy_from_slice(&output[..columns.len()]);
            }
        }
    }

    #[inline(always)]
    fn token(&self, token: usize, head: usize) -> Token<'_> {
        let RecurrenceSpec { key_heads, key_dim, value_dim, step_limits: [least, most], .. } =
            *self.spec;
        let (qkv, heads) = (&self.qkv[token * self.spec.qkv_width()..], self.spec.heads.len());
        let key_head = head / self.spec.group();
        let (q, k) = (
            &qkv[key_head * key_dim..][..key_dim],
            &qkv[(key_heads + key_head) * key_dim..][..key_dim],
        );
        let v = &qkv[2 * key_heads * key_dim + head * value_dim..][..value_dim];
        let control = |from_end: usize| {
            self.controls[(token + 1) * self.control_width - from_end * heads + head]
        };

        let raw_step = control(1) + self.spec.heads[head].step_bias;
        let step = (raw_step.max(0.0) + math::exp(-raw_step.abs()).ln_1p()).clamp(least, most);
        let (mut q_scale, mut k_scale, mut gain) = (1.0, 1.0, step);
        if self.spec.rule == Rule::GatedDelta {
            q_scale = ((math::dot(q, q) + LENGTH_EPS) * key_dim as f32).sqrt().recip();
            k_scale = (math::dot(k, k) + LENGTH_EPS).sqrt().recip();
            gain = math::sigmoid(control(2));
        }
        let (q_dot_k, decay) =
            (math::dot(q, k) * q_scale * k_scale, math::exp(-self.spec.heads[head].rate * step));
        Token { q, k, v, q_scale, k_scale, q_dot_k, decay, gain }
    }
}

/// `S = decay * S + k uᵀ`, for one panel.
#[inline(always)]
fn advance<S: Simd>(simd: S, state: &mut [Line], decay: f32, k: &[f32], update: Line) {
    for (line, k) in state.iter_mut().zip(k) {
        *line = Lanes(*line).scale_and_add(simd, decay, *k, &Lanes(update)).0;
    }
}
