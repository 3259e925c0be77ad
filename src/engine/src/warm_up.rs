//! Runs each of a GPU's step sizes once, so that no request waits for a kernel to compile and so that
//! the peak of the activations is known before the pools are sized. A CPU runs one token.

use anyhow::Result;
use slabserve_kernels::{Draw, Edit, Rules};
use slabserve_scheduler::{
    AdapterId, BLOCK_TOKENS, BlockCopy, BlockId, BlockTable, Input, Plan, Row, SeqId, SlotId,
    StateMove,
};

use super::pools::{PoolSizes, Pools};
use super::runner::{InFlight, Runner};

/// Returns the most memory that was in use, apart from the scratch pools.
pub fn warm_up(runner: &mut Runner, most_rows: usize) -> Result<usize> {
    let sizes: Vec<_> = [1].iter().chain(runner.step_sizes()).copied().collect();
    let largest = sizes[sizes.len() - 1];
    let rows = largest.min(most_rows);
    let scratch = PoolSizes { blocks: 1 + rows + largest.div_ceil(BLOCK_TOKENS), slots: rows };
    runner.allocate(scratch)?;
    mlx_rs::memory::reset_peak_memory()?;

    if let Some(encoder) = runner.encoder.as_ref().filter(|_| !runner.step_sizes().is_empty()) {
        encoder.warm_up()?;
    }
    let mut adapters = (0..runner.model().adapters).map(AdapterId).cycle();
    let mut in_flight: Option<InFlight> = None;
    // A long row may have kernels of its own.
    let lone_prompt = runner.step_sizes().last().map(|&tokens| (tokens, 1));
    for (tokens, rows) in sizes.into_iter().map(|it| (it, it.min(rows))).chain(lone_prompt) {
        let mut plan = plan(runner.pools(), tokens, rows, in_flight.is_some());
        plan.rows.iter_mut().for_each(|row| row.variant.adapter = adapters.next());
        let launched = runner.launch(plan, in_flight.as_ref())?;
        in_flight.take().map(|step| runner.read(step)).transpose()?;
        in_flight = Some(runner.sample(launched, demanding_draw)?);
        if !runner.overlaps() {
            in_flight.take().map(|step| runner.read(step)).transpose()?;
        }
    }
    in_flight.map(|step| runner.read(step)).transpose()?;
    Ok(mlx_rs::memory::peak_memory()?.saturating_sub(runner.pools().bytes(scratch)))
}

/// Takes every path of the sampler.
fn demanding_draw(row: &Row) -> Draw {
    let rules = Rules {
        top_n_sigma: 2.0,
        top_k: 40,
        typical_p: 0.9,
        top_p: 0.9,
        min_p: 0.1,
        xtc_threshold: 0.1,
        temperature: 1.0,
        mirostat: 1 + row.seq.0 as u32 % 2,
        alternatives: 1,
        ..Rules::default()
    };
    let edits = vec![Edit { token: 0, bias: 1.0, repeat: 1.0, penalty: 0.0 }];
    Draw { edits, allowed: Some(vec![u32::MAX]), rules }
}

/// Rows of one token, and a last row with the rest. Each starts a sequence.
fn plan(pools: &Pools, tokens: usize, rows: usize, follows: bool) -> Plan {
    let row = |index: usize| {
        let count = if index + 1 < rows { 1 } else { tokens - index };
        let from_device = follows && index == 0 && count == 1;
        let blocks = (index as u32..).map(BlockId).take(count.div_ceil(BLOCK_TOKENS)).collect();
        Row {
            seq: SeqId(index as u64),
            start: 0,
            input: if from_device { Input::LastSampled } else { Input::Tokens(vec![0; count]) },
            samples: true,
            media: Default::default(),
            variant: Default::default(),
            tables: vec![BlockTable { first: 0, blocks, anchor: None }; pools.count()],
            state: pools.is_recurrent().then_some(StateMove {
                from: None,
                to: SlotId(index as u32),
                replayed: 0,
            }),
        }
    };
    let copied_pools = if pools.needs_checkpoints() { pools.count() } else { 0 };
    let copies = (0..copied_pools).map(|pool| BlockCopy { pool, from: BlockId(0), to: BlockId(1) });
    Plan { copies: copies.collect(), rows: (0..rows).map(row).collect() }
}
