//! Runs every step size once, so that no request waits for a kernel to compile and so that the
//! peak of the activations is known before the pool is sized.

use anyhow::Result;
use slabserve_scheduler::{BLOCK_TOKENS, BlockId, Input, Plan, Row, SeqId};

use super::runner::{InFlight, Runner};
use super::sequence::UNWATCHED;

pub fn warm_up(runner: &mut Runner, parallel: usize) -> Result<()> {
    let sizes: Vec<_> = [1].iter().chain(runner.step_sizes()).copied().collect();
    let largest = sizes[sizes.len() - 1];
    runner.allocate(largest.min(parallel) + largest.div_ceil(BLOCK_TOKENS))?;

    let mut in_flight: Option<InFlight> = None;
    for tokens in sizes {
        let plan = plan(tokens, tokens.min(parallel), in_flight.is_some());
        let launched = runner.launch(plan, in_flight.as_ref())?;
        in_flight.take().map(|step| runner.read(step)).transpose()?;
        in_flight = Some(runner.sample(launched, |_| UNWATCHED)?);
        if !runner.overlaps() {
            in_flight.take().map(|step| runner.read(step)).transpose()?;
        }
    }
    in_flight.map(|step| runner.read(step)).transpose()?;
    Ok(())
}

/// Rows of one token, and a last row with the rest. Each starts a sequence.
fn plan(tokens: usize, rows: usize, follows: bool) -> Plan {
    let row = |index: usize| {
        let count = if index + 1 < rows { 1 } else { tokens - index };
        let from_device = follows && index == 0 && count == 1;
        Row {
            seq: SeqId(index as u64),
            start: 0,
            input: if from_device { Input::LastSampled } else { Input::Tokens(vec![0; count]) },
            blocks: (index as u32..).map(BlockId).take(count.div_ceil(BLOCK_TOKENS)).collect(),
            samples: true,
        }
    };
    Plan { rows: (0..rows).map(row).collect() }
}
