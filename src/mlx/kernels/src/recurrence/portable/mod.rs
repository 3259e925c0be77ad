//! Batches rows of about one length. Rows of one token follow the recurrence as it is written, and
//! longer ones take its chunked form.
//!
//! A slot keeps each head's `Sᵀ`, and then its notes. A note is a draft token's log of `decay`, its
//! `k` and its `u`.

mod chunked;

use std::collections::BTreeMap;

use anyhow::Result;
use chunked::Chunks;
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
    /// Each is `[heads, 1, 1]`.
    negative_rate: Array,
    step_bias: Array,
    skip: Array,
    /// `[2 * key_heads, group, 1]`. Multiplying by it also gives each head its own query and key.
    query_key_scales: Array,
    ones: Array,
    time_step: Fused<2>,
    delta_update: Fused<4>,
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

/// `Sᵀq` and `u` for each token, shaped as the inputs are, and each row's last `Sᵀ`.
struct Outcome {
    recalled: Array,
    updates: Array,
    state: Array,
}

impl Grouped {
    pub fn new(backend: &Backend, spec: RecurrenceSpec) -> Result<Self> {
        let column = |field: fn(&Head) -> f32| -> Result<Array> {
            let values: Vec<_> = spec.heads.iter().map(field).collect();
            Ok(backend.vector(&values, Dtype::Float32)?.reshape(&[-1, 1, 1])?)
        };
        // An RMS norm leaves a length of the root of `key_dim`.
        let size = if spec.rule == Rule::GatedDelta { spec.key_dim as f32 } else { 1.0 };
        let scales = [size, size.sqrt()].map(|it| vec![it.recip(); spec.heads.len()]).concat();
        let scales = backend.vector(&scales, Dtype::Float32)?;
        let ([least, most], dtype) = (spec.step_limits, backend.activations());
        Ok(Self {
            backend: backend.clone(),
            negative_rate: column(|head| -head.rate)?,
            step_bias: column(|head| head.step_bias)?,
            skip: column(|head| head.skip)?,
            query_key_scales: scales.reshape(&dims([2 * spec.key_heads, spec.group(), 1]))?,
            ones: backend.unit_weight(spec.key_dim)?,
            time_step: backend.fused(move |[raw, bias]| {
                Ok(ops::clip(ops::logaddexp(raw.add(bias)?, Array::from_f32(0.0))?, (least, most))?)
            }),
            delta_update: backend.fused(|[v, recalled, log_decay, beta]| {
                Ok(v.subtract(recalled.multiply(log_decay.exp()?)?)?.multiply(beta)?)
            }),
            advanced_state: backend.fused(|[state, log_decay, k, update]| {
                Ok(state.multiply(log_decay.exp()?)?.add(update.multiply(k)?)?)
            }),
            output: backend.fused(move |[recalled, v, skip]| {
                Ok(recalled.add(v.multiply(skip)?)?.as_dtype(dtype)?)
            }),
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
        let control = |from_end: i32| {
            let first = controls.dim(1) - from_end * heads;
            by_head(&controls.try_index((.., first..first + heads))?, 1)
        };
        let step = self.time_step.apply([&control(1)?, &self.step_bias])?;
        let log_decay = step.multiply(&self.negative_rate)?;
        let parts = qkv.as_dtype(Dtype::Float32)?.split_at_indices(&[2 * keys], 1)?;
        let (mut both, mut gain) = (by_head(&parts[0], key_dim)?, step);
        if spec.rule == Rule::GatedDelta {
            both = fast::rms_norm(both, Some(&self.ones), LENGTH_EPS / key_dim as f32)?;
            gain = ops::sigmoid(control(2)?.as_dtype(Dtype::Float32)?)?;
        }
        let both = by_head(&both.multiply(&self.query_key_scales)?, key_dim)?.split_equal(2, 1)?;
        let v = by_head(&parts[1], spec.value_dim as i32)?;
        Ok(Inputs { q: both[0].clone(), k: both[1].clone(), v, log_decay, gain })
    }

    /// Runs a group's rows and stores their states. Returns `Sᵀq` for each padded token.
    fn run(&self, group: &Group, inputs: &Inputs, slab: &mut Slab) -> Result<Array> {
        let (inputs, start) = (inputs.map(|it| group.tokens.of(it))?, self.read(group, slab)?);
        let Outcome { recalled, updates, state } = match &group.chunks {
            Some(chunks) => chunks.run(self.spec.rule, &inputs, &start)?,
            None => self.one_token(&inputs, &start)?,
        };
        let [rows, heads] = [start.dim(0), start.dim(1)];
        let by_head = |array: Array| array.reshape(&[rows, heads, -1]);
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

    fn one_token(&self, inputs: &Inputs, state: &Array) -> Result<Outcome> {
        let Inputs { q, k, v, log_decay, gain } = inputs;
        let updates = match self.spec.rule {
            Rule::GatedDelta => {
                self.delta_update.apply([v, &recall(k, state)?, log_decay, gain])?
            }
            Rule::SelectiveScan => v.multiply(gain)?,
        };
        let state = self.advanced_state.apply([state, log_decay, k, &updates.swap_axes(2, 3)?])?;
        Ok(Outcome { recalled: recall(q, &state)?, updates, state })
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

/// `Sᵀx` for each row `x` of `vectors`.
fn recall(vectors: &Array, state: &Array) -> Result<Array> {
    Ok(vectors.matmul(state.swap_axes(2, 3)?)?)
}
