//! Batches rows of about one length. Rows of one token follow the recurrence as it is written, and
//! longer ones take its chunked form.
//!
//! A slot keeps each head's `Sᵀ`, and then its notes. A note is a draft token's log of `decay`, its
//! `k` and its `u`.

mod chunked;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use chunked::{Chunks, Outcome};
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, Dtype, fast, ops};

use super::{Head, LENGTH_EPS, RecurrenceKernel, RecurrenceSpec, Rule};
use crate::batch::RecurrentRow;
use crate::fused::Fused;
use crate::selection::{Selection, length_class, padded};
use crate::slots::Slots;
use crate::tensor::dims;
use crate::{Backend, Batch, Slab};

pub struct Grouped {
    backend: Backend,
    spec: RecurrenceSpec,
    /// Each is `[2, heads]`: a row that turns controls into gains, and a row for logs of decays.
    control_bias: Array,
    step_factor: Array,
    is_beta: Array,
    /// `[heads, 1, 1]`.
    skip: Array,
    /// `[2 * key_heads, group, 1]`. Multiplying by it also gives each head its own query and key.
    query_key_scales: Array,
    ones: Array,
    gain_and_log_decay: Fused<4>,
    delta_rule: Fused<6>,
    advanced_state: Fused<4>,
    output: Fused<3>,
}

struct Tables {
    groups: Vec<Group>,
    /// Selects each token's result from those of all groups.
    results: Selection,
}

/// Rows of about one length, which all have a draft or all have none.
struct Group {
    slots: Slots,
    /// Each row's tokens, padded to one length.
    tokens: Selection,
    /// For each round of replay, the rows that are in it, as `[rows, 1, 1, 1]`.
    replays: Vec<Array>,
    longest_draft: i32,
    /// `None` if each row is one token.
    chunks: Option<Chunks>,
}

/// Each is `[tokens, heads, 1, _]`.
struct Inputs {
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    /// Beta for the delta rule, or the time step for the selective scan.
    gain: Array,
}

impl Grouped {
    pub fn new(backend: &Backend, spec: RecurrenceSpec) -> Result<Self> {
        let (heads, is_delta) = (spec.heads.len(), spec.rule == Rule::GatedDelta);
        let of_heads = |field: fn(&Head) -> f32| Vec::from_iter(spec.heads.iter().map(field));
        let pair = |both: [Vec<f32>; 2], dtype| -> Result<Array> {
            Ok(backend.vector(&both.concat(), dtype)?.reshape(&[2, -1])?)
        };
        let step_bias = of_heads(|it| it.step_bias);
        let gain_bias = if is_delta { vec![0.0; heads] } else { step_bias.clone() };
        // An RMS norm leaves a length of the root of `key_dim`.
        let size = if is_delta { spec.key_dim as f32 } else { 1.0 };
        let scales = [size, size.sqrt()].map(|it| vec![it.recip(); heads]).concat();
        let scales = backend.vector(&scales, Dtype::Float32)?;
        let [least, most] = spec.step_limits;
        Ok(Self {
            backend: backend.clone(),
            control_bias: pair([gain_bias, step_bias], Dtype::Float32)?,
            step_factor: pair([vec![1.0; heads], of_heads(|it| -it.rate)], Dtype::Float32)?,
            is_beta: pair([vec![is_delta.into(); heads], vec![0.0; heads]], Dtype::Bool)?,
            skip: backend.vector(&of_heads(|it| it.skip), Dtype::Float32)?.reshape(&[-1, 1, 1])?,
            query_key_scales: scales.reshape(&dims([2 * spec.key_heads, spec.group(), 1]))?,
            ones: backend.unit_weight(spec.key_dim)?,
            gain_and_log_decay: backend.fused(move |[raw, bias, factor, is_beta]| {
                let raw = raw.add(bias)?;
                let step = ops::clip(ops::logaddexp(&raw, Array::from_f32(0.0))?, (least, most))?;
                Ok(ops::select(is_beta, ops::sigmoid(raw)?, step.multiply(factor)?)?)
            }),
            delta_rule: backend.fused(|[state, log_decay, k, v, recalled, beta]| {
                let decay = log_decay.exp()?;
                let update = v.subtract(recalled.multiply(&decay)?)?.multiply(beta)?;
                Ok(state.multiply(decay)?.add(update.multiply(k)?)?)
            }),
            advanced_state: backend.fused(|[state, log_decay, k, update]| {
                Ok(state.multiply(log_decay.exp()?)?.add(update.multiply(k)?)?)
            }),
            output: backend.fused(|[recalled, v, skip]| Ok(recalled.add(v.multiply(skip)?)?)),
            spec,
        })
    }

    fn tables(&self, rows: &[RecurrentRow], tokens: usize) -> Result<Tables> {
        let mut classes = BTreeMap::<_, Vec<RecurrentRow>>::new();
        for row in rows {
            let class = (length_class(row.tokens.len()), row.drafted > 0);
            classes.entry(class).or_default().push(row.clone());
        }
        let (backend, mut groups, mut order) = (&self.backend, vec![], vec![]);
        for rows in classes.values() {
            let most =
                |count: fn(&RecurrentRow) -> usize| rows.iter().map(count).max().unwrap_or(0);
            let replays = (0..most(|row| row.replayed)).map(|round| {
                let is_in = Vec::from_iter(rows.iter().map(|row| u32::from(round < row.replayed)));
                Ok(backend.upload_indices(&is_in)?.reshape(&[-1, 1, 1, 1])?)
            });
            let longest = most(|row| row.tokens.len());
            let chunks = (longest > 1).then(|| Chunks::new(backend, rows, longest)).transpose()?;
            let length = chunks.as_ref().map_or(1, Chunks::padded_length);
            let tokens = rows.iter().flat_map(|row| padded(row.tokens.clone(), length));
            let tokens = Vec::from_iter(tokens.map(|token| token as u32));
            groups.push(Group {
                slots: Slots::new(backend, rows)?,
                tokens: Selection::new(backend, &tokens)?,
                replays: replays.collect::<Result<_>>()?,
                longest_draft: most(|row| row.drafted) as i32,
                chunks,
            });
            order.extend(tokens);
        }
        Ok(Tables { groups, results: Selection::inverse(backend, &order, tokens)? })
    }

    fn inputs(&self, controls: &Array, qkv: &Array) -> Result<Inputs> {
        let spec = &self.spec;
        let [heads, key_dim, keys] =
            dims([spec.heads.len(), spec.key_dim, spec.key_heads * spec.key_dim]);
        let by_head = |array: &Array, width: i32| array.reshape(&[qkv.dim(0), -1, 1, width]);
        // The delta rule has betas before the time steps. The scan's steps serve both rows.
        let is_delta = spec.rule == Rule::GatedDelta;
        let first = controls.dim(1) - (1 + i32::from(is_delta)) * heads;
        let raw = controls.try_index((.., first..))?.reshape(&[qkv.dim(0), -1, heads])?;
        let inputs = [&raw, &self.control_bias, &self.step_factor, &self.is_beta];
        let [gain, log_decay] = halves(&by_head(&self.gain_and_log_decay.apply(inputs)?, 1)?)?;
        let parts = qkv.as_dtype(Dtype::Float32)?.split_at_indices(&[2 * keys], 1)?;
        let mut both = by_head(&parts[0], key_dim)?;
        if is_delta {
            both = fast::rms_norm(both, Some(&self.ones), LENGTH_EPS / key_dim as f32)?;
        }
        let [q, k] = halves(&by_head(&both.multiply(&self.query_key_scales)?, key_dim)?)?;
        Ok(Inputs { q, k, v: by_head(&parts[1], spec.value_dim as i32)?, log_decay, gain })
    }

    /// Runs a group's rows and stores their states. Returns `Sᵀq` for each padded token.
    fn run(&self, group: &Group, inputs: &Inputs, slab: &mut Slab) -> Result<Array> {
        let (inputs, start) = (inputs.map(|it| group.tokens.of(it))?, self.read(group, slab)?);
        let [rows, heads] = [start.dim(0), start.dim(1)];
        let by_head = |array: Array| array.reshape(&[rows, heads, -1]);
        let Some(chunks) = &group.chunks else {
            let state = self.after_one_token(&inputs, &start)?;
            group.slots.write(slab, &by_head(state.clone())?)?;
            return recall(&inputs.q, &state);
        };
        let Outcome { recalled, updates, state } = chunks.run(self.spec.rule, &inputs, &start)?;
        let stored = if group.longest_draft > 0 {
            let notes = ops::concatenate(&[inputs.log_decay, inputs.k, updates], 3)?;
            let notes = notes.reshape(&[rows, -1, heads, notes.dim(3)])?.swap_axes(1, 2)?;
            let after_first = self.replay(&start, &notes.try_index((.., .., ..1))?)?;
            let drafted = notes.try_index((.., .., 1..1 + group.longest_draft))?;
            ops::concatenate(&[by_head(after_first)?, by_head(drafted)?], 2)?
        } else {
            by_head(state)?
        };
        group.slots.write(slab, &stored)?;
        Ok(recalled)
    }

    /// Each row's `Sᵀ` after its replay, as `[rows, heads, value_dim, key_dim]`.
    fn read(&self, group: &Group, slab: &Slab) -> Result<Array> {
        let spec = &self.spec;
        let [heads, keys, values, note] =
            dims([spec.heads.len(), spec.key_dim, spec.value_dim, spec.note_floats()]);
        let stored = group.slots.read(slab)?;
        let floats = |first: i32, count: i32| stored.try_index((.., .., first..first + count));
        let mut state = floats(0, keys * values)?.reshape(&[-1, heads, values, keys])?;
        for (round, rows) in (0..).zip(&group.replays) {
            let note = floats(keys * values + round * note, note)?.expand_dims(2)?;
            state = ops::select(rows, self.replay(&state, &note)?, &state)?;
        }
        Ok(state)
    }

    fn after_one_token(&self, inputs: &Inputs, state: &Array) -> Result<Array> {
        let (Inputs { k, log_decay, gain, .. }, v) = (inputs, inputs.v.swap_axes(2, 3)?);
        if self.spec.rule == Rule::SelectiveScan {
            return self.advanced_state.apply([state, log_decay, k, &v.multiply(gain)?]);
        }
        let recalled = state.matmul(k.swap_axes(2, 3)?)?;
        self.delta_rule.apply([state, log_decay, k, &v, &recalled, gain])
    }

    /// Applies one note, `[rows, heads, 1, note_floats]`.
    fn replay(&self, state: &Array, note: &Array) -> Result<Array> {
        let parts = note.split_at_indices(&dims([1, 1 + self.spec.key_dim]), 3)?;
        self.advanced_state.apply([state, &parts[0], &parts[1], &parts[2].swap_axes(2, 3)?])
    }
}

impl RecurrenceKernel for Grouped {
    fn head_floats(&self) -> usize {
        self.spec.key_dim * self.spec.value_dim + self.backend.draft_room * self.spec.note_floats()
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
        let inputs = self.inputs(controls, qkv)?;
        let recalled = tables.groups.iter().map(|group| self.run(group, &inputs, slab));
        let recalled = ops::concatenate(&recalled.collect::<Result<Vec<_>>>()?, 0)?;
        let output = self.output.apply([&tables.results.of(&recalled)?, &inputs.v, &self.skip])?;
        Ok(output.reshape(&[qkv.dim(0), -1])?)
    }
}

impl Inputs {
    fn map(&self, change: impl Fn(&Array) -> Result<Array>) -> Result<Self> {
        let [q, k, v, log_decay, gain] =
            [&self.q, &self.k, &self.v, &self.log_decay, &self.gain].map(change);
        Ok(Self { q: q?, k: k?, v: v?, log_decay: log_decay?, gain: gain? })
    }
}

fn halves(heads: &Array) -> Result<[Array; 2]> {
    heads.split_equal(2, 1)?.try_into().ok().context("an array has two halves")
}

/// `Sᵀx` for each row `x` of `vectors`.
fn recall(vectors: &Array, state: &Array) -> Result<Array> {
    Ok(vectors.matmul(state.swap_axes(2, 3)?)?)
}
