//! A smaller model that proposes draft tokens. It is a second executor, with pools of its own.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use slabserve_core::{Input, ModelInfo, PoolSizes, Row, SamplingInput, SeqId, TokenId};
use slabserve_scheduler::{DraftRequest, DraftScheduler};

use crate::EngineConfig;
use crate::pipeline::{Pipeline, StepHandler, StepOutput};
use crate::request_state::RequestState;
use crate::warm_up::warm_up;

/// The most sequences that a recurrent draft model follows at once.
const MAX_RECURRENT_SEQS: usize = 16;
/// Models with one tokenizer pad their logits differently, but by less than one part in this many.
const VOCAB_PADDING_PARTS: usize = 8;
/// A dearer draft model is planned as if it cost this share of a step, or it would never be tried.
const MAX_COST: f32 = 1.0 / 3.0;

/// Describes a draft model that fits the target model, before any of its weights is read.
#[derive(Clone)]
pub struct DraftModelConfig {
    /// Its weights and its slots.
    pub fixed_bytes: usize,
    /// Its KV pools have as many blocks as the target model's.
    pub block_bytes: usize,
    slots: usize,
    max_batch_tokens: usize,
    /// The cost of one of its steps, as a share of one of the target model's.
    cost: f32,
}

pub struct DraftModel {
    pub scheduler: DraftScheduler,
    pipeline: Pipeline,
    config: DraftModelConfig,
}

impl DraftModelConfig {
    pub fn new(config: &EngineConfig, draft: &ModelInfo, target: &ModelInfo) -> Result<Self> {
        let (own, wanted) = (draft.vocab_size, target.vocab_size);
        ensure!(
            own.abs_diff(wanted) <= own.max(wanted) / VOCAB_PADDING_PARTS,
            "the draft model does not fit: its vocabulary has {own} tokens, and the model's {wanted}"
        );
        let weight_bytes = draft.footprint.weight_bytes;
        let cost = weight_bytes as f32 / target.footprint.weight_bytes as f32;
        if cost > 0.5 {
            tracing::warn!("the draft model is over half the model's size, and may slow it down");
        }
        let sequences = if draft.cache.is_recurrent() { config.max_num_seqs } else { 0 };
        let slots = sequences.min(MAX_RECURRENT_SEQS) * DraftScheduler::SLOTS_PER_SEQUENCE;
        Ok(Self {
            fixed_bytes: weight_bytes + slots * draft.cache.slot_bytes,
            block_bytes: draft.cache.block_bytes,
            slots,
            max_batch_tokens: config.max_batch_tokens,
            cost: cost.min(MAX_COST),
        })
    }
}

impl DraftModel {
    /// Warms the model up, and leaves it one block until [`Self::allocate_cache`] gives it more.
    /// The pipeline may not overlap steps, because each draft token needs the last.
    pub fn new(mut pipeline: Pipeline, config: DraftModelConfig) -> Result<Self> {
        warm_up(&mut pipeline, MAX_RECURRENT_SEQS)?;
        let scheduler = allocate(&mut pipeline, &config, 1)?;
        Ok(Self { scheduler, pipeline, config })
    }

    pub fn allocate_cache(&mut self, blocks: usize) -> Result<()> {
        self.scheduler = allocate(&mut self.pipeline, &self.config, blocks)?;
        Ok(())
    }

    pub(super) fn cost(&self) -> f32 {
        self.config.cost
    }

    /// The cost of computing what it has not seen of `history`, in tokens of the target model.
    pub(super) fn catch_up_cost(&self, seq: SeqId, history: &[TokenId]) -> f32 {
        history.len().saturating_sub(self.scheduler.computed_tokens(seq)) as f32 * self.cost()
    }

    /// Makes drafts of up to these lengths. A sequence gets none while the draft model is still
    /// catching up on it, or if there is no room for it.
    pub(super) fn draft(
        &mut self,
        lengths: &[(SeqId, usize)],
        states: &mut HashMap<SeqId, RequestState>,
        target_vocab_size: usize,
    ) -> Result<HashMap<SeqId, Vec<TokenId>>> {
        let request = |&(seq, length): &(SeqId, usize)| DraftRequest {
            seq,
            history: states[&seq].sampling().history(),
            length,
        };
        let mut plan = self.scheduler.plan_catch_up(&Vec::from_iter(lengths.iter().map(request)));
        let vocab_size = self.pipeline.executor().info().vocab_size;
        let (drafts, unfinished) = Default::default();
        let mut sampler =
            DraftSampler { lengths, states, vocab_size, target_vocab_size, drafts, unfinished };
        while !plan.rows.is_empty() {
            plan.rows.iter_mut().for_each(|row| replace_unknown_tokens(row, vocab_size));
            self.pipeline.run(plan, &mut sampler)?;
            plan = self.scheduler.plan_decode(&std::mem::take(&mut sampler.unfinished));
        }
        Ok(sampler.drafts)
    }
}

fn allocate(
    pipeline: &mut Pipeline,
    &DraftModelConfig { slots, max_batch_tokens, .. }: &DraftModelConfig,
    blocks: usize,
) -> Result<DraftScheduler> {
    let kv_pools = pipeline.executor().info().cache.kv_pools.len();
    let blocks = if kv_pools > 0 { blocks } else { 0 };
    pipeline.executor_mut().allocate_cache(PoolSizes { blocks, slots })?;
    Ok(DraftScheduler::new(kv_pools, blocks, slots, max_batch_tokens))
}

/// A token that the draft model lacks may be read as any other. That can only make a draft worse.
fn replace_unknown_tokens(row: &mut Row, vocab_size: usize) {
    if let Input::Tokens(tokens) = &mut row.input {
        tokens.iter_mut().filter(|id| **id as usize >= vocab_size).for_each(|id| *id = 0);
    }
}

/// Adds one token to each draft in each step.
struct DraftSampler<'a> {
    lengths: &'a [(SeqId, usize)],
    states: &'a mut HashMap<SeqId, RequestState>,
    vocab_size: usize,
    target_vocab_size: usize,
    drafts: HashMap<SeqId, Vec<TokenId>>,
    /// The newest token of each draft that is to grow further.
    unfinished: Vec<(SeqId, TokenId)>,
}

impl StepHandler for DraftSampler<'_> {
    /// With the request's own sampler and randomness, a draft token is most often the real one.
    fn sampling_input(&mut self, row: &Row) -> SamplingInput {
        let state = self.states.get_mut(&row.seq).expect("a live request");
        let mut input = state.sampling_mut().input_after(self.drafts.entry(row.seq).or_default());
        input.adjustments.retain(|adjustment| (adjustment.token as usize) < self.vocab_size);
        input.params.top_logprobs = 0;
        input
    }

    fn process_output(&mut self, output: StepOutput) -> Result<()> {
        for (row, sampled) in output.plan.sampling_rows().zip(output.sampled) {
            let token = sampled.filter(|it| it.surprise.is_some()).map(|it| it.token);
            let Some(token) = token.filter(|&id| (id as usize) < self.target_vocab_size) else {
                continue;
            };
            let draft = self.drafts.entry(row.seq).or_default();
            draft.push(token);
            if !self.lengths.contains(&(row.seq, draft.len())) {
                self.unfinished.push((row.seq, token));
            }
        }
        Ok(())
    }
}
