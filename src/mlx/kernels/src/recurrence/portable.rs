//! One round of MLX operations for each token of the longest row, over the rows that are that long.

use std::cmp::Reverse;

use anyhow::Result;
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, Dtype, fast, ops};

use super::{Head, LENGTH_EPS, RecurrenceKernel, RecurrenceSpec, Rule};
use crate::batch::RecurrentRow;
use crate::slots::Slots;
use crate::tensor::dims;
use crate::{Backend, Batch, Slab};

pub struct Stepped {
    backend: Backend,
    spec: RecurrenceSpec,
    /// Each is `[heads, 1, 1]`.
    rate: Array,
    step_bias: Array,
    skip: Array,
}

/// Rows are taken longest first, so that those in a round are always the first few.
struct Tables {
    slots: Slots,
    rows_in_round: Vec<i32>,
    /// The tokens in the order of the rounds, and each token's index in that order.
    order: Array,
    places: Array,
    /// For each round of replay, the rows that are in it, as `[rows, 1, 1, 1]`.
    replays: Vec<Array>,
    longest_draft: usize,
    has_draft: Array,
    /// The index in `order` of each draft token that a slot has room to record.
    noted: Array,
}

/// Each is `[tokens, heads, 1, _]`, in the order of the rounds.
struct Inputs {
    q: Array,
    k: Array,
    v: Array,
    decay: Array,
    /// Beta for the delta rule, or the time step for the selective scan.
    gain: Array,
}

impl Stepped {
    pub fn new(backend: &Backend, spec: RecurrenceSpec) -> Result<Self> {
        let column = |field: fn(&Head) -> f32| -> Result<Array> {
            let values: Vec<_> = spec.heads.iter().map(field).collect();
            Ok(backend.vector(&values, Dtype::Float32)?.reshape(&[-1, 1, 1])?)
        };
        let (rate, step_bias, skip) =
            (column(|head| head.rate)?, column(|head| head.step_bias)?, column(|head| head.skip)?);
        Ok(Self { backend: backend.clone(), spec, rate, step_bias, skip })
    }

    fn tables(&self, rows: &[RecurrentRow], tokens: usize) -> Result<Tables> {
        let mut rows = rows.to_vec();
        rows.sort_by_key(|row| Reverse(row.tokens.len()));
        let (mut rows_in_round, mut order, mut places) = (vec![], vec![], vec![0; tokens]);
        for round in 0..rows[0].tokens.len() {
            let tokens: Vec<_> =
                rows.iter().map_while(|row| row.tokens.clone().nth(round)).collect();
            rows_in_round.push(tokens.len() as i32);
            for token in tokens {
                places[token] = order.len() as u32;
                order.push(token as u32);
            }
        }
        let mask = |is_in: &dyn Fn(&RecurrentRow) -> bool| -> Result<Array> {
            let words = Vec::from_iter(rows.iter().map(|row| u32::from(is_in(row))));
            Ok(self.backend.upload(&words)?.reshape(&[-1, 1, 1, 1])?)
        };
        let longest = |count: fn(&RecurrentRow) -> usize| rows.iter().map(count).max().unwrap_or(0);
        let replays = (0..longest(|row| row.replayed)).map(|n| mask(&|row| n < row.replayed));
        // Unused room gets the row's first token.
        let noted = rows.iter().flat_map(|row| {
            let offsets = (1..=self.backend.draft_room).map(|n| n * usize::from(n <= row.drafted));
            offsets.map(|offset| places[row.tokens.start + offset])
        });
        Ok(Tables {
            slots: Slots::new(&self.backend, &rows)?,
            rows_in_round,
            order: self.backend.upload(&order)?,
            places: self.backend.upload(&places)?,
            replays: replays.collect::<Result<_>>()?,
            longest_draft: longest(|row| row.drafted),
            has_draft: mask(&|row| row.drafted > 0)?,
            noted: self.backend.upload(&Vec::from_iter(noted))?,
        })
    }

    /// Each row's state after its replay, and its old notes as `[rows, heads, floats]`.
    fn read(&self, tables: &Tables, slab: &Slab) -> Result<(Array, Array)> {
        let [heads, keys, values] =
            dims([self.spec.heads.len(), self.spec.key_dim, self.spec.value_dim]);
        let stored = tables.slots.read(slab)?;
        let mut state =
            stored.try_index((.., .., ..keys * values))?.reshape(&[-1, heads, keys, values])?;
        let notes = stored.try_index((.., .., keys * values..))?;
        for (first, rows) in (0..).step_by(self.note_floats()).zip(&tables.replays) {
            let part = |start: i32, count: i32| {
                notes.try_index((.., .., first + start..first + start + count))?.expand_dims(2)
            };
            let next =
                advance(&state.multiply(part(0, 1)?)?, &part(1, keys)?, &part(1 + keys, values)?)?;
            state = ops::select(rows, next, &state)?;
        }
        Ok((state, notes))
    }

    /// A note records one draft token's decay, key and update.
    fn note_floats(&self) -> usize {
        1 + self.spec.key_dim + self.spec.value_dim
    }

    fn inputs(&self, controls: &Array, qkv: &Array, order: &Array) -> Result<Inputs> {
        let spec = &self.spec;
        let [heads, keys, key_dim, group] =
            dims([spec.heads.len(), spec.key_heads * spec.key_dim, spec.key_dim, spec.group()]);
        let columns = |array: &Array, range: std::ops::Range<i32>, width: i32| {
            let chosen = array.try_index((.., range))?.take_axis(order, 0)?;
            chosen.as_dtype(Dtype::Float32)?.reshape(&[order.dim(0), -1, 1, width])
        };
        let (mut q, mut k) =
            (columns(qkv, 0..keys, key_dim)?, columns(qkv, keys..2 * keys, key_dim)?);
        let v = columns(qkv, 2 * keys..qkv.dim(1), spec.value_dim as i32)?;

        let end = controls.dim(1);
        let raw_step = columns(controls, end - heads..end, 1)?.add(&self.step_bias)?;
        let step = ops::clip(
            ops::logaddexp(raw_step, Array::from_f32(0.0))?,
            (spec.step_limits[0], spec.step_limits[1]),
        )?;
        let decay = step.multiply(&self.rate)?.negative()?.exp()?;
        let mut gain = step;
        if spec.rule == Rule::GatedDelta {
            // An RMS norm gives the root of `key_dim` as the length.
            let size = key_dim as f32;
            let scaled = |x: &Array, by: f32| {
                fast::rms_norm(x, None, LENGTH_EPS / size)?.multiply(Array::from_f32(by))
            };
            (q, k) = (scaled(&q, size.recip())?, scaled(&k, size.sqrt().recip())?);
            gain = ops::sigmoid(columns(controls, end - 2 * heads..end - heads, 1)?)?;
        }
        let for_each_head = |x| ops::repeat_axis::<f32>(x, group, 1);
        Ok(Inputs { q: for_each_head(q)?, k: for_each_head(k)?, v, decay, gain })
    }
}

impl RecurrenceKernel for Stepped {
    fn head_floats(&self) -> usize {
        self.spec.key_dim * self.spec.value_dim + self.backend.draft_room * self.note_floats()
    }

    fn apply(
        &self,
        controls: &Array,
        qkv: &Array,
        batch: &Batch,
        slab: &mut Slab,
    ) -> Result<Array> {
        let rows = batch.recurrent_rows(slab, self.backend.draft_room)?;
        let tables = batch.tables((), || self.tables(rows, batch.tokens()))?;
        let inputs = self.inputs(controls, qkv, &tables.order)?;

        let (mut state, mut notes) = self.read(&tables, slab)?;
        let (mut new_notes, mut after_first) = (vec![], None);
        let (mut outputs, mut finished, mut at) = (vec![], vec![], 0);
        for &count in &tables.rows_in_round {
            if count < state.dim(0) {
                finished.push(state.try_index(count..)?);
                state = state.try_index(..count)?;
            }
            let now = |array: &Array| array.try_index(at..at + count);
            let (k, mut update) = (now(&inputs.k)?, now(&inputs.v)?);
            state = state.multiply(now(&inputs.decay)?)?;
            if self.spec.rule == Rule::GatedDelta {
                update = update.subtract(k.matmul(&state)?)?;
            }
            update = update.multiply(now(&inputs.gain)?)?;
            state = advance(&state, &k, &update)?;
            if tables.longest_draft > 0 && new_notes.len() <= tables.longest_draft {
                after_first.get_or_insert_with(|| state.clone());
                new_notes.push(ops::concatenate(&[now(&inputs.decay)?, k, update], 3)?);
            }
            outputs.push(now(&inputs.q)?.matmul(&state)?);
            at += count;
        }
        finished.push(state);
        finished.reverse();

        let output = ops::concatenate(&outputs, 0)?.add(inputs.v.multiply(&self.skip)?)?;
        // Evaluate the output now, with the states. Left lazy, it would keep every
        // round's state alive.
        mlx_rs::transforms::eval([&output, &finished[0]])?;
        let mut state = ops::concatenate(&finished, 0)?;
        let by_head = [state.dim(0), state.dim(1), -1];
        if let Some(after_first) = after_first {
            state = ops::select(&tables.has_draft, after_first, state)?;
            let noted = ops::concatenate(&new_notes, 0)?.take_axis(&tables.noted, 0)?;
            let noted = noted.reshape(&[state.dim(0), -1, noted.dim(1), noted.dim(3)])?;
            notes = noted.swap_axes(1, 2)?.reshape(&by_head)?;
        }
        let mut stored = state.reshape(&by_head)?;
        if self.backend.draft_room > 0 {
            stored = ops::concatenate(&[stored, notes], 2)?;
        }
        tables.slots.write(slab, &stored)?;
        Ok(output.reshape(&[at, -1])?.take_axis(&tables.places, 0)?.as_dtype(qkv.dtype())?)
    }
}

/// `S + k uᵀ`, for a state that has already decayed.
fn advance(state: &Array, k: &Array, update: &Array) -> Result<Array> {
    Ok(state.add(k.swap_axes(2, 3)?.multiply(update)?)?)
}
