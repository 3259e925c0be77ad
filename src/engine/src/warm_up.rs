//! Runs each padded size of step once, so that no request waits for a kernel to compile and the
//! peak of the activations is known before the pools are sized. Without padding, it runs one token.

use anyhow::Result;
use slabserve_core::{
    AdapterId, BLOCK_TOKENS, BlockCopy, BlockId, BlockTable, Input, LogitAdjustment, ModelInfo,
    Plan, PoolSizes, PoolingParams, Row, SamplerParams, SamplingInput, SeqId, SlotId, StateMove,
};

use crate::pipeline::{Pipeline, StepHandler, StepOutput};

/// Returns the most memory that was in use, apart from the pools that it allocates for itself.
pub fn warm_up(pipeline: &mut Pipeline, max_rows: usize) -> Result<usize> {
    let (model, buckets) =
        (pipeline.executor().info().clone(), pipeline.buckets().sizes().to_vec());
    let largest = buckets.last().copied().unwrap_or(1);
    let rows = largest.min(max_rows);
    let scratch = PoolSizes { blocks: 1 + rows + largest.div_ceil(BLOCK_TOKENS), slots: rows };
    pipeline.executor_mut().allocate_cache(scratch)?;
    if model.vision.is_some() && !buckets.is_empty() {
        pipeline.executor_mut().warm_up_vision()?;
    }

    let mut adapters = (0..model.adapters).map(AdapterId).cycle();
    let batches = [1].iter().chain(&buckets).map(|&tokens| (tokens, tokens.min(rows)));
    // A long row may have kernels of its own.
    let lone_prompt = buckets.last().map(|&tokens| (tokens, 1));
    for (tokens, rows) in batches.chain(lone_prompt) {
        let mut plan = plan(&model, tokens, rows, !pipeline.is_empty());
        plan.rows.iter_mut().for_each(|row| row.variant.adapter = adapters.next());
        pipeline.run(plan, &mut EverySampler)?;
    }
    pipeline.flush(&mut EverySampler)?;
    Ok(pipeline.executor().peak_memory()?.saturating_sub(model.cache.bytes(scratch)))
}

/// Takes every path of the sampler, and ignores the output.
struct EverySampler;

impl StepHandler for EverySampler {
    fn sampling_input(&mut self, row: &Row) -> SamplingInput {
        let params = SamplerParams {
            top_n_sigma: 2.0,
            top_k: 40,
            typical_p: 0.9,
            top_p: 0.9,
            min_p: 0.1,
            xtc_threshold: 0.1,
            temperature: 1.0,
            mirostat: 1 + row.seq.0 as u32 % 2,
            top_logprobs: 1,
            ..SamplerParams::default()
        };
        let adjustments = vec![LogitAdjustment { token: 0, bias: 1.0, repeat: 1.0, penalty: 0.0 }];
        SamplingInput { adjustments, allowed: Some(vec![u32::MAX]), params }
    }

    fn process_output(&mut self, _: StepOutput) -> Result<()> {
        Ok(())
    }
}

/// Rows of one token, and a last row with the rest. Each row starts a sequence.
fn plan(model: &ModelInfo, tokens: usize, rows: usize, overlaps: bool) -> Plan {
    let (cache, samples) = (&model.cache, model.generates());
    // An encoder has no position past its context, so the rest may take several rows.
    let longest = if cache.is_stateless() { model.context } else { tokens };
    let rest = (rows - 1..tokens).step_by(longest).map(|start| longest.min(tokens - start));
    let counts = std::iter::repeat_n(1, rows - 1).chain(rest);
    let row = |(index, count): (usize, usize)| {
        let from_device = samples && overlaps && index == 0 && count == 1;
        let blocks = (index as u32..).map(BlockId).take(count.div_ceil(BLOCK_TOKENS)).collect();
        let state = StateMove { from: None, to: SlotId(index as u32), replayed: 0 };
        Row {
            seq: SeqId(index as u64),
            start: 0,
            input: if from_device { Input::LastSampled } else { Input::Tokens(vec![0; count]) },
            samples,
            pooling: (!samples).then(PoolingParams::default),
            media: Default::default(),
            variant: Default::default(),
            tables: vec![BlockTable { first: 0, blocks, sink_block: None }; cache.kv_pools.len()],
            state: cache.is_recurrent().then_some(state),
        }
    };
    let copied_pools = if cache.needs_snapshots() { cache.kv_pools.len() } else { 0 };
    let copies = (0..copied_pools).map(|pool| BlockCopy { pool, from: BlockId(0), to: BlockId(1) });
    Plan { copies: copies.collect(), rows: counts.enumerate().map(row).collect() }
}
