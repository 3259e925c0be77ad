//! Sequences start, go on in place, and fork from one another, in slots first filled with NaN.
//!
//! Each case runs again with drafts. Its reference then has none: see [`play_by_token`].

use anyhow::Result;
use mlx_rs::Array;
use mlx_rs::ops::indexing::TryIndexOp;
use rand::RngExt;
use rand::seq::{IndexedRandom, SliceRandom};
use slabserve_core::{Input, Row, SlotId, StateMove};

use super::{CheckContext, Matrix, row, skipped_on};
use crate::{
    Backend, Batch, ConvForm, ConvSpec, Float, Head, RecurrenceSpec, Rule, Slab, Stateful,
};

const SLOTS: u32 = 9;
/// This is more tokens than a CUDA tile or chunk holds.
const DRAFT_ROOM: usize = 36;

/// The least room that the drafts of [`random_steps`] need.
const SHORT_DRAFT_ROOM: usize = 5;

struct Step {
    runs: Vec<Run>,
    input: Matrix,
}

#[derive(Clone, Copy)]
struct Run {
    tokens: usize,
    /// Whether all tokens but the first are draft tokens.
    is_drafted: bool,
    from: Option<u32>,
    replayed: usize,
    to: u32,
}

type Apply<'a> = &'a dyn Fn(&Array, &Batch, &mut Slab) -> Result<Array>;

pub fn check(context: &mut CheckContext) -> Result<()> {
    check_with(context, 0)?;
    check_with(context, DRAFT_ROOM)
}

pub fn self_check_conv(context: &mut CheckContext, form: (usize, usize, ConvForm)) -> Result<()> {
    conv(context, form, SHORT_DRAFT_ROOM)
}

pub fn self_check_recurrence(
    context: &mut CheckContext,
    rule: Rule,
    shape: [usize; 4],
) -> Result<()> {
    recurrence(context, rule, shape, SHORT_DRAFT_ROOM)
}

fn check_with(context: &mut CheckContext, room: usize) -> Result<()> {
    conv(context, (600, 4, ConvForm::Silu), room)?;
    conv(context, (10, 3, ConvForm::Gated), room)?;
    let small = [
        (Rule::GatedDelta, [4, 2, 12, 20]),
        (Rule::GatedDelta, [2, 1, 16, 8]),
        (Rule::SelectiveScan, [6, 2, 33, 7]),
    ];
    let large = [
        (Rule::GatedDelta, [32, 16, 128, 128]),
        (Rule::GatedDelta, [4, 2, 40, 72]),
        (Rule::SelectiveScan, [8, 1, 256, 64]),
        (Rule::SelectiveScan, [4, 2, 128, 24]),
    ];
    let large = large.into_iter().filter(|_| context.tuned.float() == Float::Bf16);
    for (rule, shape) in context.cases(small, Vec::from_iter(large)) {
        recurrence(context, rule, shape, room)?;
    }
    Ok(())
}

fn conv(
    context: &mut CheckContext,
    (channels, taps, form): (usize, usize, ConvForm),
    room: usize,
) -> Result<()> {
    let (weights, bias) = (context.vector(taps * channels, 1.0), context.vector(channels, 1.0));
    let spec = ConvSpec { channels, weights, bias, form };
    let steps = random_steps(context, 3 * channels + 1, room);
    let compute = |backend: &Backend, by_token: bool| {
        let conv = backend.conv(spec.clone())?;
        let player = if by_token { play_by_token } else { play };
        player(backend, &conv, 0, &steps, &|input, batch, slab| conv.apply(input, batch, slab))
    };
    compare(context, format!("convolution {channels}x{taps}, {form:?}"), room, compute)
}

fn recurrence(
    context: &mut CheckContext,
    rule: Rule,
    [heads, key_heads, key_dim, value_dim]: [usize; 4],
    room: usize,
) -> Result<()> {
    let constants = context.vector(3 * heads, 1.0);
    let head = |c: &[f32]| Head { rate: (3.0 * c[0] - 2.0).exp(), step_bias: c[1], skip: c[2] };
    let heads = constants.chunks(3).map(head).collect();
    let spec =
        RecurrenceSpec { rule, key_heads, key_dim, value_dim, heads, step_limits: [0.2, 1.5] };
    let state_elements = spec.output_width() * key_dim;
    // The notes of drafts may take nearly as much again.
    let is_large =
        state_elements >= 1 << 19 && context.room_for_slabs >= 2 * (size_of::<f32>() << 31);
    let past_31_bits = if is_large { (1 << 31) / state_elements } else { 0 };
    let steps = random_steps(context, spec.qkv_width(), room);
    let compute = |backend: &Backend, by_token: bool| {
        let recurrence = backend.recurrence(spec.clone())?;
        let skipped = skipped_on(backend, past_31_bits) as u32;
        let player = if by_token { play_by_token } else { play };
        player(backend, &recurrence, skipped, &steps, &|input, batch, slab| {
            recurrence.apply(input, input, batch, slab)
        })
    };
    compare(
        context,
        format!("{rule:?} {key_dim}x{value_dim}, from slot {past_31_bits}"),
        room,
        compute,
    )
}

fn compare(
    context: &mut CheckContext,
    case: String,
    room: usize,
    compute: impl Fn(&Backend, bool) -> Result<Vec<Array>>,
) -> Result<()> {
    let reference = context.expected(|backend| compute(backend, room > 0))?;
    let case = case + if room > 0 { ", with drafts" } else { "" };
    context.compare_with(case, reference, |it| compute(&it.clone().with_draft_room(room), false))
}

/// Generates random steps. The first fills every slot with NaN, recorded draft tokens included.
fn random_steps(context: &mut CheckContext, width: usize, room: usize) -> Vec<Step> {
    let tokens = 4.max(1 + room);
    let poison = Matrix { values: vec![f32::NAN; tokens * SLOTS as usize * width], width };
    let runs =
        (0..SLOTS).map(|to| Run { tokens, is_drafted: room > 0, from: None, replayed: 0, to });
    let mut steps = vec![Step { runs: runs.collect(), input: poison }];
    let (mut slots, mut sound) = (Vec::from_iter(0..SLOTS), Vec::new());
    let mut noted = [0; SLOTS as usize];
    for _ in 0..7 {
        slots.shuffle(&mut context.rng);
        let written = &slots[..context.rng.random_range(1..6)];
        let mut runs = Vec::new();
        for &to in written {
            let frozen = sound.iter().copied().filter(|slot| !written.contains(slot));
            let own = [Some(to); 4].into_iter().filter(|_| sound.contains(&to));
            let sources: Vec<_> = frozen.map(Some).chain(own).chain([None]).collect();
            let lengths = if room > 0 {
                [1, 1, 2, 3, 4, 6, 6, 1 + room]
            } else {
                [1, 1, 1, 2, 3, 16, 37, 70]
            };
            let tokens = lengths[context.rng.random_range(0..8)];
            let from = sources.choose(&mut context.rng).copied().flatten();
            let is_drafted = room > 0 && context.rng.random_bool(0.8);
            let replayed =
                context.rng.random_range(0..=from.map_or(0, |from| noted[from as usize]));
            noted[to as usize] = if is_drafted { tokens - 1 } else { 0 };
            runs.push(Run { tokens, is_drafted, from, replayed, to });
        }
        sound.extend(written);
        let tokens =
            runs.iter().map(|run| run.tokens).sum::<usize>() + context.rng.random_range(0..4);
        steps.push(Step { runs, input: context.matrix(tokens, width, 2.0) });
    }
    steps
}

/// Runs the steps on a slab that has `skipped` unused slots first.
fn play(
    backend: &Backend,
    operation: &dyn Stateful,
    skipped: u32,
    steps: &[Step],
    apply: Apply,
) -> Result<Vec<Array>> {
    let mut slab = operation.new_slab((skipped + SLOTS) as usize)?;
    let mut results = Vec::new();
    for Step { runs, input } in steps {
        let rows = Vec::from_iter(runs.iter().map(|run| run.row(skipped)));
        let input = input.on(backend)?;
        let output = apply(&input, &Batch::new(&rows, input.dim(0) as usize)?, &mut slab)?;
        mlx_rs::transforms::eval([&output, slab.fence()])?;
        results.push(output.try_index(..runs.iter().map(|run| run.tokens as i32).sum::<i32>())?);
    }
    Ok(results.split_off(1))
}

/// The reference for [`play`], which needs no replay: each draft token gets a slot of its own.
fn play_by_token(
    backend: &Backend,
    operation: &dyn Stateful,
    _skipped: u32,
    steps: &[Step],
    apply: Apply,
) -> Result<Vec<Array>> {
    let slot_after = |slot: u32, draft_tokens: usize| slot + SLOTS * draft_tokens as u32;
    let longest = steps.iter().flat_map(|step| &step.runs).map(|run| run.tokens).max();
    let mut slab = operation.new_slab(slot_after(0, longest.unwrap_or(1)) as usize)?;
    let mut results = Vec::new();
    for Step { runs, input } in &steps[1..] {
        let (input, mut at) = (input.on(backend)?, 0);
        for run in runs {
            let mut from = run.from.map(|from| slot_after(from, run.replayed));
            let (pieces, tokens) = if run.is_drafted { (run.tokens, 1) } else { (1, run.tokens) };
            for to in (0..pieces).map(|draft_tokens| slot_after(run.to, draft_tokens)) {
                let piece = Run { tokens, is_drafted: false, from, replayed: 0, to };
                let input = input.try_index(at..at + tokens as i32)?;
                let output = apply(&input, &Batch::new(&[piece.row(0)], tokens)?, &mut slab)?;
                mlx_rs::transforms::eval([&output, slab.fence()])?;
                results.push(output);
                (from, at) = (Some(to), at + tokens as i32);
            }
        }
    }
    Ok(results)
}

impl Run {
    fn row(&self, skipped: u32) -> Row {
        let id = |slot: u32| SlotId(skipped + slot);
        let state = StateMove { from: self.from.map(id), to: id(self.to), replayed: self.replayed };
        let kind = if self.is_drafted { Input::Drafted } else { Input::Tokens };
        Row { input: kind(vec![0; self.tokens]), state: Some(state), ..row(0..self.tokens) }
    }
}
