//! A fake executor. It runs the model of `model.rs` on real block tables and slots, and panics when
//! the loop breaks the rules of the [`Executor`] trait.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, ensure};
use slabserve_core::{
    BLOCK_TOKENS, BlockTable, CacheCopier, Executor, ForwardBatch, Image, InputToken, MediaKey,
    MediaSpan, ModelInfo, PoolSizes, Row, SampledToken, SamplingInput, SeqId, StepId, VisionPlan,
};

use super::copier::{FakeCopier, Transfers};
use super::model::{self, Embedding, Hidden, VOCAB_SIZE};

const WORK_PER_TOKEN: u64 = 10;

pub struct FakeExecutor {
    info: ModelInfo,
    probe: Rc<Probe>,
    /// For each KV pool, the key at each token of each block.
    keys: Vec<Vec<u64>>,
    /// For each slot, the state and then what it would be after each draft token noted there.
    slots: Vec<Vec<u64>>,
    /// Each image that has been begun, and how much of its work is done.
    images: BTreeMap<MediaKey, (Arc<Image>, u64)>,
    steps: BTreeMap<StepId, Step>,
    next_step: u64,
    transfers: Transfers,
}

/// Lets a test watch and break an executor that the loop owns.
#[derive(Default)]
pub struct Probe {
    /// The device fails when this many more calls have been made.
    pub calls_until_failure: Cell<Option<usize>>,
    /// Every token count of a forward pass or of its logits so far.
    pub sizes: RefCell<BTreeSet<usize>>,
    pub forward_passes: Cell<usize>,
    pub open_steps: Cell<usize>,
    /// The cases that the test has met.
    pub seen: RefCell<BTreeSet<&'static str>>,
}

struct Step {
    hidden: Vec<Hidden>,
    logits_indices: Vec<u32>,
    sampled: Option<Vec<Option<SampledToken>>>,
    is_finished: bool,
}

impl Probe {
    pub fn note(&self, case: &'static str, has_happened: bool) {
        if has_happened {
            self.seen.borrow_mut().insert(case);
        }
    }

    pub fn call(&self) -> Result<()> {
        let left = self.calls_until_failure.get();
        ensure!(left != Some(0), "the device failed");
        self.calls_until_failure.set(left.map(|left| left - 1));
        Ok(())
    }
}

impl FakeExecutor {
    pub fn boxed(info: ModelInfo, probe: Rc<Probe>) -> Box<dyn Executor> {
        let (keys, slots, images, steps, transfers) = Default::default();
        Box::new(Self { info, probe, keys, slots, images, steps, next_step: 0, transfers })
    }

    fn embedding(&self, batch: &ForwardBatch, row: &Row, position: usize, at: usize) -> Embedding {
        let token = match batch.tokens[at] {
            InputToken::Known(token) => token,
            InputToken::Sampled(index) => {
                self.probe.note("token taken from the device", true);
                let previous = &self.steps[&batch.previous.expect("a step is in flight")];
                let sampled = previous.sampled.as_ref().expect("the previous step has sampled");
                sampled[index as usize].as_ref().map_or(0, |sampled| sampled.token)
            }
        };
        assert!((token as usize) < VOCAB_SIZE);
        let Some(index) = MediaSpan::within(&row.media.spans, position..position + 1).next() else {
            return Embedding::Token(token);
        };
        let (span, (image, done)) = (&row.media.spans[index], &self.images[&row.media.key(index)]);
        assert_eq!(*done, span.work, "a row reads an image that is not encoded");
        self.probe.note("image read", true);
        model::image_embedding(image, position - span.tokens.start)
    }

    /// Runs one row, whose first token is at `hidden.len()` in the batch.
    fn run_row(&mut self, batch: &ForwardBatch, row: &Row, hidden: &mut Vec<Hidden>) {
        let mut states =
            Vec::from_iter(row.state.map(|state| {
                state.from.map_or(0, |from| self.slots[from.0 as usize][state.replayed])
            }));
        for position in row.start..row.start + row.input.token_count() {
            let input = (position, self.embedding(batch, row, position, hidden.len()));
            let key = |pool: usize, at| self.keys[pool][key_index(&row.tables[pool], at)];
            let (pools, state) = (&self.info.cache.kv_pools, states.last().copied());
            let output = model::forward(pools, row.variant, input, state, key);
            for (keys, table) in self.keys.iter_mut().zip(&row.tables) {
                keys[key_index(table, position)] = output.hash;
            }
            states.extend(state.map(|_| output.hash));
            hidden.push(output);
        }
        if let Some(state) = row.state {
            let before_draft = states.len() - 1 - row.input.draft().len();
            self.slots[state.to.0 as usize] = states.split_off(before_draft);
        }
    }

    fn sample_at(
        &self,
        step: StepId,
        tokens: impl Iterator<Item = u32>,
        inputs: &[SamplingInput],
    ) -> Result<Vec<Option<SampledToken>>> {
        self.probe.call()?;
        let hidden = tokens.map(|token| self.steps[&step].hidden[token as usize]);
        let sampled =
            Vec::from_iter(hidden.zip(inputs).map(|(it, input)| model::sample(it, input)));
        assert_eq!(sampled.len(), inputs.len(), "each input has a row of logits");
        Ok(sampled)
    }
}

impl Executor for FakeExecutor {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn allocate_cache(&mut self, sizes: PoolSizes) -> Result<()> {
        assert!(self.steps.is_empty(), "a step still uses the pools");
        self.keys = vec![vec![0; sizes.blocks * BLOCK_TOKENS]; self.info.cache.kv_pools.len()];
        self.slots = vec![Vec::new(); sizes.slots];
        Ok(())
    }

    fn peak_memory(&self) -> Result<usize> {
        Ok(0)
    }

    fn forward(&mut self, batch: &ForwardBatch) -> Result<StepId> {
        self.probe.call()?;
        assert_eq!(Vec::from_iter(self.steps.keys().copied()), Vec::from_iter(batch.previous));
        self.probe.sizes.borrow_mut().extend([batch.tokens.len(), batch.logits_indices.len()]);
        self.probe.note("padded", batch.tokens.len() > batch.plan.token_count());
        self.probe.note("overlapped", batch.previous.is_some());
        for copy in &batch.plan.copies {
            let [from, to] = [copy.from, copy.to].map(|block| block.0 as usize * BLOCK_TOKENS);
            self.keys[copy.pool].copy_within(from..from + BLOCK_TOKENS, to);
        }
        let mut hidden = Vec::new();
        batch.plan.rows.iter().for_each(|row| self.run_row(batch, row, &mut hidden));

        let step = StepId(self.next_step);
        self.next_step += 1;
        self.probe.forward_passes.update(|count| count + 1);
        let logits_indices = batch.logits_indices.clone();
        self.steps.insert(step, Step { hidden, logits_indices, sampled: None, is_finished: false });
        self.probe.open_steps.set(self.steps.len());
        Ok(step)
    }

    fn sample(&mut self, step: StepId, inputs: Vec<SamplingInput>) -> Result<()> {
        let tokens = self.steps[&step].logits_indices.iter().copied();
        let sampled = self.sample_at(step, tokens, &inputs)?;
        let earlier = self.steps.get_mut(&step).unwrap().sampled.replace(sampled);
        assert!(earlier.is_none(), "a step samples once");
        Ok(())
    }

    fn wait(&mut self, step: StepId) -> Result<Vec<Option<SampledToken>>> {
        self.probe.call()?;
        let step = self.steps.get_mut(&step).unwrap();
        assert!(!std::mem::replace(&mut step.is_finished, true), "a step is read once");
        Ok(step.sampled.take().expect("the step has sampled"))
    }

    fn pooled(&mut self, step: StepId) -> Result<Vec<Vec<f32>>> {
        assert!(self.steps[&step].is_finished);
        Ok(Vec::new())
    }

    fn sample_rows(
        &mut self,
        step: StepId,
        rows: &[u32],
        inputs: Vec<SamplingInput>,
    ) -> Result<Vec<Option<SampledToken>>> {
        let tokens = rows.iter().map(|&row| self.steps[&step].logits_indices[row as usize]);
        self.sample_at(step, tokens, &inputs)
    }

    fn sample_tokens(
        &mut self,
        step: StepId,
        logits_indices: &[u32],
        inputs: Vec<SamplingInput>,
    ) -> Result<Vec<Option<SampledToken>>> {
        self.probe.sizes.borrow_mut().insert(logits_indices.len());
        self.probe.note("prompt logprobs", true);
        self.sample_at(step, logits_indices.iter().copied(), &inputs)
    }

    fn release(&mut self, step: StepId) {
        assert!(self.steps.remove(&step).unwrap().is_finished);
        self.probe.open_steps.set(self.steps.len());
    }

    fn vision_cost(&self, tokens: usize) -> u64 {
        tokens as u64 * WORK_PER_TOKEN
    }

    fn encode_images(
        &mut self,
        plan: VisionPlan,
        image_of: &dyn Fn(SeqId, usize) -> Arc<Image>,
    ) -> Result<()> {
        self.probe.call()?;
        for key in &plan.dropped {
            self.images.remove(key).expect("a dropped image was begun");
        }
        for chunk in plan.chunks {
            let begin = || (image_of(chunk.source.0, chunk.source.1), 0);
            let (_, done) = self.images.entry(chunk.key).or_insert_with(begin);
            self.probe.note("image encoded in chunks", *done > 0);
            *done = chunk.until;
        }
        Ok(())
    }

    fn warm_up_vision(&mut self) -> Result<()> {
        self.probe.call()
    }

    fn copier(&mut self) -> Option<Box<dyn CacheCopier + '_>> {
        let Self { transfers, keys, slots, probe, .. } = self;
        Some(Box::new(FakeCopier { transfers, keys, slots, probe }))
    }
}

/// Where a sequence's key at `position` lies in its pool.
fn key_index(table: &BlockTable, position: usize) -> usize {
    let block = table.sink_block.filter(|_| position < BLOCK_TOKENS);
    let block = block.unwrap_or_else(|| table.blocks[position / BLOCK_TOKENS - table.first]);
    block.0 as usize * BLOCK_TOKENS + position % BLOCK_TOKENS
}
