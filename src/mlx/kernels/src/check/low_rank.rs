//! LoRA adapters of different ranks and target projections, mixed with tokens that have none.

use anyhow::Result;
use rand::RngExt;
use slabserve_core::AdapterId;

use super::CheckContext;
use crate::{Activation, Update};

/// The outputs of three fused projections, their inputs, and the tokens of each batch.
type Case = ([usize; 3], usize, &'static [usize]);

const SMALL: [Case; 2] = [([37, 1, 12], 21, &[1, 5, 40]), ([64, 32, 32], 64, &[2, 150])];
const LARGE: [Case; 2] =
    [([4096, 1024, 1024], 4096, &[1, 32, 300, 700]), ([192, 192, 192], 14_336, &[3, 130])];

/// Each adapter's rank in each projection.
const RANKS: [[usize; 3]; 4] = [[16, 16, 16], [3, 0, 18], [0, 0, 0], [0, 100, 0]];

pub fn check(context: &mut CheckContext) -> Result<()> {
    for (parts, inputs, batches) in context.cases(SMALL, LARGE) {
        let outputs = parts.iter().sum();
        let adapters = RANKS.map(|ranks| updates(context, parts, inputs, ranks));
        let mut batch = |&tokens: &usize| {
            let choose = |token: usize| match context.rng.random_range(0..=RANKS.len()) {
                _ if token == 0 => Some(AdapterId(0)),
                adapter => adapter.checked_sub(1).map(AdapterId),
            };
            let choices = Vec::from_iter((0..tokens).map(choose));
            (context.matrix(tokens, inputs, 1.0), context.matrix(tokens, outputs, 1.0), choices)
        };
        let batches = Vec::from_iter(batches.iter().map(&mut batch));
        context.compare(format!("adapters from {inputs} to {outputs}"), |backend| {
            let low_rank = backend.low_rank([outputs, inputs], &adapters)?;
            let swiglu = backend.activation(Activation::SWIGLU, outputs / 2)?;
            let mut sums = Vec::new();
            for (x, y, choices) in &batches {
                let (x, y) = (x.on(backend)?, y.on(backend)?);
                let choices = choices.iter().copied().collect();
                sums.push(low_rank.add(&x, y.clone(), &choices)?);
                sums.push(low_rank.add_activated(&x, &y, &choices, &*swiglu)?);
            }
            Ok(sums)
        })?;
    }
    Ok(())
}

fn updates(
    context: &mut CheckContext,
    parts: [usize; 3],
    inputs: usize,
    ranks: [usize; 3],
) -> Vec<Update> {
    let mut tensor = |rows, width: usize| context.tensor(rows, width, 2.0 / (width as f32).sqrt());
    let update = |part: usize| {
        let (first, outputs, rank) =
            (parts[..part].iter().sum::<usize>(), parts[part], ranks[part]);
        // Split the outputs into two runs, as a model family that reorders them does.
        let runs = [(first + outputs / 2, outputs.div_ceil(2)), (first, outputs / 2)];
        let runs = runs.into_iter().filter(|&(_, count)| count > 0);
        let ups = runs.map(|(first, count)| (first, tensor(count, rank))).collect();
        Update { down: tensor(rank, inputs), scale: 0.5 + part as f32, ups }
    };
    (0..parts.len()).filter(|&part| ranks[part] > 0).map(update).collect()
}
