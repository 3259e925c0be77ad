//! Turns a plan into tensors and back: `launch` the forward pass, `sample`, then `read`.
//!
//! Only `read` has to wait for the device, so the next step can be launched before it.

use std::collections::HashMap;
use std::iter::repeat_n;

use anyhow::{Context, Result};
use mlx_rs::{Array, ops, transforms};
use slabserve_kernels::{Backend, Batch, Draw, Drawn, Gather, Sampled, Sampler, Slab};
use slabserve_models::Decoder;
use slabserve_scheduler::{Input, MEDIA_BIT, Plan, Row, SeqId};

use super::buckets::Buckets;
use super::encoder::Encoder;
use super::pools::{PoolSizes, Pools};

pub struct Runner {
    pub encoder: Option<Encoder>,
    backend: Backend,
    model: Decoder,
    pools: Pools,
    sampler: Sampler,
    gather: Gather,
    slabs: Vec<Slab>,
    buckets: Buckets,
}

/// A forward pass that has been started.
pub struct Launched {
    pub plan: Plan,
    hidden: Array,
    /// A row for each row of the plan that samples, then one for each draft token, then padding.
    logits: Option<Array>,
    tickets: Vec<Array>,
}

/// A step whose draws have been started too.
pub struct InFlight {
    pub plan: Plan,
    hidden: Array,
    sampled: Option<Sampled>,
    /// Kept only if a row has a draft.
    logits: Option<Array>,
    tickets: Vec<Array>,
}

impl Runner {
    pub fn launch(&mut self, plan: Plan, previous: Option<&InFlight>) -> Result<Launched> {
        self.copy_blocks(&plan)?;
        let mut batch = Batch::new(&plan.rows, self.buckets.pad(token_count(&plan)))?;
        if let Some(encoder) = &self.encoder {
            batch.inlays = encoder.inlays(&plan)?;
        }
        let tokens = self.tokens(&plan, batch.tokens(), previous)?;
        let hidden = self.model.forward(&tokens, &batch, &mut self.slabs)?;
        let logits = self.logits(&plan, &hidden, sampling_tokens(&plan))?;
        let tickets: Vec<_> = self.slabs.iter().map(|slab| slab.ticket().clone()).collect();
        transforms::async_eval(logits.iter().chain(&tickets))?;
        Ok(Launched { plan, hidden, logits, tickets })
    }

    pub fn sample(
        &self,
        launched: Launched,
        draw_for: impl FnMut(&Row) -> Draw,
    ) -> Result<InFlight> {
        let Launched { plan, hidden, logits, tickets } = launched;
        let draws = sampling_rows(&plan).map(draw_for).collect();
        let sampled = logits.as_ref().map(|it| self.sampler.launch(it, draws)).transpose()?;
        let logits = logits.filter(|_| plan.rows.iter().any(|row| !row.input.draft().is_empty()));
        Ok(InFlight { plan, hidden, sampled, logits, tickets })
    }

    /// Makes more draws, each from the row of `logits` that it names, and waits for them.
    pub fn draw_from(
        &self,
        logits: &Array,
        draws: Vec<(usize, Draw)>,
    ) -> Result<Vec<Option<Drawn>>> {
        let (rows, draws): (Vec<_>, _) =
            draws.into_iter().map(|(row, it)| (row as u32, it)).unzip();
        let chosen = self.gather.rows(logits, &self.backend.upload(&rows)?)?;
        self.sampler.launch(&chosen, draws)?.read()
    }

    /// Waits for the step, and makes more draws: each from the token at its offset past `first`.
    pub fn score(
        &self,
        step: &InFlight,
        first: usize,
        draws: &[(usize, Draw)],
    ) -> Result<Vec<Option<Drawn>>> {
        let (tokens, draws) =
            draws.iter().map(|(at, it)| ((first + at) as u32, it.clone())).unzip();
        let logits =
            self.logits(&step.plan, &step.hidden, tokens)?.context("there is nothing to score")?;
        self.sampler.launch(&logits, draws)?.read()
    }

    /// Waits for the step. Gives a result for each row that samples: `None` if its logits were NaN.
    pub fn read(&self, step: InFlight) -> Result<(Plan, Vec<Option<Drawn>>)> {
        let drawn = step.sampled.map(Sampled::read).transpose()?.unwrap_or_default();
        drop(step.hidden);
        transforms::eval(&step.tickets)?;
        if !self.overlaps() {
            // MLX updates a portable slab in place only if nothing else still holds it.
            slabserve_kernels::synchronize()?;
        }
        Ok((step.plan, drawn))
    }

    /// Whether a step may be launched before the last one is read.
    pub fn overlaps(&self) -> bool {
        self.backend.runs_ahead()
    }

    fn copy_blocks(&mut self, plan: &Plan) -> Result<()> {
        if plan.copies.is_empty() {
            return Ok(());
        }
        for (state, slab) in self.model.states().into_iter().zip(&mut self.slabs) {
            let copies = Vec::from_iter(
                plan.copies.iter().copied().filter(|copy| Some(copy.pool) == slab.pool),
            );
            if !copies.is_empty() {
                state.copy_blocks(&copies, slab)?;
            }
        }
        Ok(())
    }

    /// The step's ids, of which some may be draws that are still on the device.
    fn tokens(&self, plan: &Plan, padded: usize, previous: Option<&InFlight>) -> Result<Array> {
        let pending = previous.map(InFlight::token_indices).unwrap_or_default();
        let (mut known, mut sources) = (vec![0; padded], (0..padded as u32).collect::<Vec<_>>());
        let mut at = 0;
        for row in &plan.rows {
            match &row.input {
                Input::Tokens(tokens) | Input::Drafted(tokens) => {
                    known[at..][..tokens.len()].copy_from_slice(tokens)
                }
                Input::LastSampled => {
                    let index = pending.get(&row.seq).context("no draw is in flight for a row")?;
                    sources[at] = (padded + index) as u32;
                }
            }
            at += row.input.token_count();
        }
        // An inlay will replace whatever is looked up for a picture's token.
        known.iter_mut().filter(|token| **token >= MEDIA_BIT).for_each(|token| *token = 0);
        let known = self.backend.upload(&known)?;
        let Some(sampled) = previous.and_then(|step| step.sampled.as_ref()) else {
            return Ok(known);
        };
        let all = ops::concatenate(&[&known, sampled.on_device()], 0)?;
        let tokens = self.gather.rows(&all.expand_dims(1)?, &self.backend.upload(&sources)?)?;
        Ok(tokens.squeeze_axes(&[1])?)
    }

    fn logits(&self, plan: &Plan, hidden: &Array, mut tokens: Vec<u32>) -> Result<Option<Array>> {
        if tokens.is_empty() {
            return Ok(None);
        }
        tokens.resize(self.buckets.pad(tokens.len()), 0);
        let chosen = self.gather.rows(hidden, &self.backend.upload(&tokens)?)?;
        let of_row = |row: &Row| repeat_n(row.variant.adapter, row.input.token_count());
        let adapters = Vec::from_iter(plan.rows.iter().flat_map(of_row));
        let adapters = tokens.iter().map(|&token| adapters[token as usize]).collect();
        self.model.logits(&chosen, &adapters).map(Some)
    }

    /// It has no slabs until [`Self::allocate`].
    pub fn new(
        backend: Backend,
        model: Decoder,
        encoder: Option<Encoder>,
        step_tokens: usize,
    ) -> Result<Self> {
        let (sampler, gather) = (backend.sampler(model.vocabulary_size())?, backend.gather()?);
        Ok(Self {
            encoder,
            buckets: Buckets::new(backend.device(), step_tokens),
            pools: Pools::of(&model.states()),
            backend,
            model,
            sampler,
            gather,
            slabs: Vec::new(),
        })
    }

    /// Replaces the slabs with empty ones.
    pub fn allocate(&mut self, sizes: PoolSizes) -> Result<()> {
        self.slabs.clear();
        self.backend.release_cache()?;
        self.slabs = self.pools.allocate(&self.model.states(), sizes)?;
        Ok(())
    }

    pub fn model(&self) -> &Decoder {
        &self.model
    }

    pub fn pools(&self) -> &Pools {
        &self.pools
    }

    pub fn step_sizes(&self) -> &[usize] {
        self.buckets.sizes()
    }
}

impl Drop for Runner {
    /// Queued work may still be using the slabs and the pinned buffers.
    fn drop(&mut self) {
        _ = slabserve_kernels::synchronize();
    }
}

impl InFlight {
    /// As in [`Launched`], if a row has a draft.
    pub fn logits_with_drafts(&self) -> Option<Array> {
        self.logits.clone()
    }

    /// Where each sequence's draw lies in [`Sampled::on_device`].
    fn token_indices(&self) -> HashMap<SeqId, usize> {
        let Some(sampled) = &self.sampled else { return HashMap::new() };
        let rows = sampling_rows(&self.plan).enumerate();
        rows.map(|(index, row)| (row.seq, sampled.token_index(index))).collect()
    }
}

pub fn sampling_rows(plan: &Plan) -> impl Iterator<Item = &Row> {
    plan.rows.iter().filter(|row| row.samples)
}

/// Where in the step each row that samples has its last certain token, then where drafts lie.
fn sampling_tokens(plan: &Plan) -> Vec<u32> {
    let (mut last, mut drafted, mut end) = (Vec::new(), Vec::new(), 0);
    for row in &plan.rows {
        end += row.input.token_count() as u32;
        let certain = end - row.input.draft().len() as u32;
        last.extend(row.samples.then_some(certain - 1));
        drafted.extend(certain..end);
    }
    [last, drafted].concat()
}

pub fn token_count(plan: &Plan) -> usize {
    plan.rows.iter().map(|row| row.input.token_count()).sum()
}
