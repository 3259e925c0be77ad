//! Sequences start, go on in place, and fork from one another, in slots first filled with NaN.

use anyhow::Result;
use mlx_rs::Array;
use mlx_rs::ops::indexing::TryIndexOp;
use rand::RngExt;
use rand::seq::{IndexedRandom, SliceRandom};
use slabserve_scheduler::{Row, SlotId, StateMove};

use super::{Matrix, Trial, row};
use crate::{
    Backend, Batch, ConvForm, ConvSpec, Float, Head, RecurrenceSpec, Rule, Slab, Stateful,
};

const SLOTS: u32 = 9;

struct Step {
    /// The tokens of each row, and the slots that it reads and writes.
    runs: Vec<(usize, Option<u32>, u32)>,
    input: Matrix,
}

pub fn check(trial: &mut Trial) -> Result<()> {
    for (channels, taps, form) in [(600, 4, ConvForm::Silu), (10, 3, ConvForm::Gated)] {
        let (weights, bias) = (trial.vector(taps * channels, 1.0), trial.vector(channels, 1.0));
        let spec = ConvSpec { channels, weights, bias, form };
        let steps = invent_steps(trial, 3 * channels + 1);
        trial.compare(format!("convolution {channels}x{taps}, {form:?}"), |backend| {
            let conv = backend.conv(spec.clone())?;
            play(backend, &conv, 0, &steps, |input, batch, slab| conv.apply(input, batch, slab))
        })?;
    }

    let small = [(Rule::GatedDelta, [4, 2, 12, 20]), (Rule::SelectiveScan, [6, 2, 33, 7])];
    let large = [(Rule::GatedDelta, [32, 16, 128, 128]), (Rule::SelectiveScan, [8, 1, 256, 64])];
    let large = large.into_iter().filter(|_| trial.tuned.float() == Float::Bf16);
    for (rule, [heads, key_heads, key_dim, value_dim]) in trial.cases(small, Vec::from_iter(large))
    {
        let constants = trial.vector(3 * heads, 1.0);
        let heads = constants.chunks(3).map(|c| Head {
            rate: (3.0 * c[0] - 2.0).exp(),
            step_bias: c[1],
            skip: c[2],
        });
        let spec = RecurrenceSpec {
            rule,
            key_heads,
            key_dim,
            value_dim,
            heads: heads.collect(),
            step_limits: [0.2, 1.5],
        };
        let state_elements = spec.output_width() * key_dim;
        let past_31_bits =
            if state_elements >= 1 << 19 { (1 << 31) / state_elements as u32 } else { 0 };
        let steps = invent_steps(trial, spec.qkv_width());
        trial.compare(
            format!("{rule:?} {key_dim}x{value_dim}, from slot {past_31_bits}"),
            |backend| {
                let recurrence = backend.recurrence(spec.clone())?;
                let skipped = if backend.is_tuned() { past_31_bits } else { 0 };
                play(backend, &recurrence, skipped, &steps, |input, batch, slab| {
                    recurrence.apply(input, input, batch, slab)
                })
            },
        )?;
    }
    Ok(())
}

/// The first step fills every slot with NaN.
fn invent_steps(trial: &mut Trial, width: usize) -> Vec<Step> {
    let poison = Matrix { values: vec![f32::NAN; 4 * SLOTS as usize * width], width };
    let mut steps =
        vec![Step { runs: (0..SLOTS).map(|slot| (4, None, slot)).collect(), input: poison }];
    let (mut slots, mut sound) = (Vec::from_iter(0..SLOTS), Vec::new());
    for _ in 0..7 {
        slots.shuffle(&mut trial.rng);
        let written = &slots[..trial.rng.random_range(1..6)];
        let mut runs = Vec::new();
        for &to in written {
            let frozen = sound.iter().copied().filter(|slot| !written.contains(slot));
            let own = [Some(to); 4].into_iter().filter(|_| sound.contains(&to));
            let sources: Vec<_> = frozen.map(Some).chain(own).chain([None]).collect();
            let tokens = [1, 1, 1, 2, 3, 16, 37, 70][trial.rng.random_range(0..8)];
            runs.push((tokens, sources.choose(&mut trial.rng).copied().flatten(), to));
        }
        sound.extend(written);
        let tokens = runs.iter().map(|run| run.0).sum::<usize>() + trial.rng.random_range(0..4);
        steps.push(Step { runs, input: trial.matrix(tokens, width, 2.0) });
    }
    steps
}

/// The slab has `skipped` unused slots first.
fn play(
    backend: &Backend,
    operation: &dyn Stateful,
    skipped: u32,
    steps: &[Step],
    apply: impl Fn(&Array, &Batch, &mut Slab) -> Result<Array>,
) -> Result<Vec<Array>> {
    let id = |slot: u32| SlotId(skipped + slot);
    let mut slab = operation.new_slab((skipped + SLOTS) as usize)?;
    let mut results = Vec::new();
    for Step { runs, input } in steps {
        let rows = runs.iter().map(|&(tokens, from, to)| Row {
            state: Some(StateMove { from: from.map(id), to: id(to) }),
            ..row(0..tokens)
        });
        let input = input.on(backend)?;
        let output =
            apply(&input, &Batch::new(&Vec::from_iter(rows), input.dim(0) as usize)?, &mut slab)?;
        mlx_rs::transforms::eval([&output, slab.ticket()])?;
        results.push(output.try_index(..runs.iter().map(|run| run.0 as i32).sum::<i32>())?);
    }
    Ok(results.split_off(1))
}
