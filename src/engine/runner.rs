//! Turns a plan into tensors and back: `launch` the forward pass, `sample`, then `read`.
//!
//! Only `read` has to wait for the device, so the next step can be launched before it.

use std::collections::HashMap;

use anyhow::{Context, Result};
use mlx_rs::{Array, ops, transforms};
use slabserve_kernels::{
    self as kernels, Backend, Batch, Draw, Drawn, Gather, Sampled, Sampler, Slab,
};
use slabserve_models::Model;
use slabserve_scheduler::{Input, Plan, Row, SeqId, StateKind};

use super::buckets::Buckets;

pub struct Runner {
    backend: Backend,
    model: Box<dyn Model>,
    sampler: Sampler,
    gather: Gather,
    slabs: Vec<Slab>,
    buckets: Buckets,
}

/// A forward pass that has been started.
pub struct Launched {
    pub plan: Plan,
    /// A row for each row of the plan that samples, then padding.
    logits: Option<Array>,
    tickets: Vec<Array>,
}

/// A step whose draws have been started too.
pub struct InFlight {
    plan: Plan,
    sampled: Option<Sampled>,
    tickets: Vec<Array>,
}

impl Runner {
    pub fn launch(&mut self, plan: Plan, previous: Option<&InFlight>) -> Result<Launched> {
        let batch = self.batch(&plan)?;
        let tokens = self.tokens(&plan, batch.tokens(), previous)?;
        let hidden = self.model.forward(&tokens, &batch, &mut self.slabs)?;
        let logits = self.logits(&plan, &batch, hidden)?;
        let tickets: Vec<_> = self.slabs.iter().map(|slab| slab.ticket().clone()).collect();
        transforms::async_eval(logits.iter().chain(&tickets))?;
        Ok(Launched { plan, logits, tickets })
    }

    pub fn sample(&self, launched: Launched, draw_for: impl Fn(&Row) -> Draw) -> Result<InFlight> {
        let Launched { plan, logits, tickets } = launched;
        let draws = sampling_rows(&plan).map(draw_for).collect();
        let sampled = logits.map(|logits| self.sampler.launch(&logits, draws)).transpose()?;
        Ok(InFlight { plan, sampled, tickets })
    }

    /// Waits for the step. Gives a result for each row that samples: `None` if its logits were NaN.
    pub fn read(&self, step: InFlight) -> Result<(Plan, Vec<Option<Drawn>>)> {
        let drawn = step.sampled.map(Sampled::read).transpose()?.unwrap_or_default();
        transforms::eval(&step.tickets)?;
        if !self.overlaps() {
            // MLX updates a portable slab in place only if nothing else still holds it.
            self.backend.synchronize()?;
        }
        Ok((step.plan, drawn))
    }

    /// Whether a step may be launched before the last one is read.
    pub fn overlaps(&self) -> bool {
        self.backend.runs_ahead()
    }

    fn batch(&self, plan: &Plan) -> Result<Batch> {
        let mut offset = 0;
        let rows = plan.rows.iter().map(|row| {
            let count = row.input.token_count();
            offset += count;
            let blocks = row.blocks.iter().map(|block| block.0).collect();
            kernels::Row { offset: offset - count, positions: row.start..row.start + count, blocks }
        });
        Batch::new(rows.collect(), self.buckets.pad(offset))
    }

    /// The step's ids, of which some may be draws that are still on the device.
    fn tokens(&self, plan: &Plan, padded: usize, previous: Option<&InFlight>) -> Result<Array> {
        let pending = previous.map(InFlight::token_indices).unwrap_or_default();
        let (mut known, mut sources) = (vec![0; padded], (0..padded as u32).collect::<Vec<_>>());
        let mut at = 0;
        for row in &plan.rows {
            match &row.input {
                Input::Tokens(tokens) => known[at..][..tokens.len()].copy_from_slice(tokens),
                Input::LastSampled => {
                    let index = pending.get(&row.seq).context("no draw is in flight for a row")?;
                    sources[at] = (padded + index) as u32;
                }
            }
            at += row.input.token_count();
        }
        let known = self.backend.upload(&known)?;
        let Some(sampled) = previous.and_then(|step| step.sampled.as_ref()) else {
            return Ok(known);
        };
        let all = ops::concatenate(&[&known, sampled.on_device()], 0)?;
        let tokens = self.gather.rows(&all.expand_dims(1)?, &self.backend.upload(&sources)?)?;
        Ok(tokens.squeeze_axes(&[1])?)
    }

    fn logits(&self, plan: &Plan, batch: &Batch, hidden: Array) -> Result<Option<Array>> {
        let rows = plan.rows.iter().zip(batch.rows().iter()).filter(|(row, _)| row.samples);
        let mut last: Vec<_> =
            rows.map(|(_, row)| (row.offset + row.positions.len() - 1) as u32).collect();
        if last.is_empty() {
            return Ok(None);
        }
        last.resize(self.buckets.pad(last.len()), 0);
        let chosen = self.gather.rows(&hidden, &self.backend.upload(&last)?)?;
        self.model.logits(&chosen).map(Some)
    }

    /// It has no pool until [`Self::allocate`].
    pub fn new(
        backend: Backend,
        model: Box<dyn Model>,
        vocabulary: usize,
        buckets: Buckets,
    ) -> Result<Self> {
        Ok(Self {
            sampler: backend.sampler(vocabulary)?,
            gather: backend.gather()?,
            backend,
            model,
            slabs: Vec::new(),
            buckets,
        })
    }

    /// Replaces the pool with an empty one.
    pub fn allocate(&mut self, blocks: usize) -> Result<()> {
        self.slabs.clear();
        self.backend.release_cache()?;
        let states = self.model.states();
        let slabs = states.iter().map(|state| state.attention.new_slab(blocks));
        self.slabs = slabs.collect::<Result<_>>().context("cannot allocate the KV pool")?;
        Ok(())
    }

    /// Over all layers.
    pub fn block_bytes(&self) -> usize {
        self.model.states().iter().map(|state| state.attention.block_bytes()).sum()
    }

    pub fn state_kinds(&self) -> Vec<StateKind> {
        self.model.states().iter().map(|state| state.kind).collect()
    }

    pub fn step_sizes(&self) -> &[usize] {
        self.buckets.sizes()
    }
}

impl Drop for Runner {
    /// Queued work may still be using the slabs and the pinned buffers.
    fn drop(&mut self) {
        _ = self.backend.synchronize();
    }
}

impl InFlight {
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
