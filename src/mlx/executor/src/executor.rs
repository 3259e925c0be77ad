//! Turns a batch into arrays, and sampled tokens back into plain data.

use std::collections::BTreeMap;
use std::iter::repeat_n;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use mlx_rs::{Array, memory, transforms};
use slabserve_core::{
    AdapterId, BlockCopy, CacheCopier, Executor, ForwardBatch, Image, InputToken, ModelInfo,
    PoolSizes, Row, SampledToken, SamplingInput, SeqId, StepId, VisionPlan,
};
use slabserve_kernels::{
    Backend, Batch, Concat, Device, Gather, PendingRows, PendingTokens, Sampler, Slab, SlabCopier,
    Stateful, TransferMemory,
};
use slabserve_models::Model;

use crate::copier::{Copier, rest_if};
use crate::shared_backend::ReleaseOnDrop;
use crate::vision::{VisionBatching, VisionEncoder};

pub struct MlxExecutor {
    steps: BTreeMap<StepId, Step>,
    next_step: u64,
    /// One for each of the model's states. Empty until the cache is allocated.
    slabs: Vec<Slab>,
    transfers: Option<SlabCopier>,
    vision: Option<VisionEncoder>,
    model: Model,
    info: ModelInfo,
    sampler: Sampler,
    concat: Concat,
    gather: Gather,
    backend: Backend,
    /// What other models held when this one was loaded. MLX counts the whole process's memory.
    others_bytes: usize,
    _release: ReleaseOnDrop,
}

/// The arrays of a step that has not been released.
struct Step {
    hidden: Array,
    /// The adapter of each token.
    adapters: Vec<Option<AdapterId>>,
    /// Freed once sampling is queued, unless the step has drafts to verify.
    logits: Option<Array>,
    has_drafts: bool,
    sampled: Option<PendingTokens>,
    pooled: Option<PendingRows>,
    fences: Vec<Array>,
}

impl Executor for MlxExecutor {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn allocate_cache(&mut self, sizes: PoolSizes) -> Result<()> {
        self.slabs.clear();
        self.backend.release_cache()?;
        let cache = &self.info.cache;
        let slab = |state: &dyn Stateful| {
            let pool = cache.kv_pools.iter().position(|&kind| kind == state.kind());
            let mut slab =
                state.new_slab(if pool.is_some() { sizes.blocks } else { sizes.slots })?;
            slab.pool = pool;
            Ok(slab)
        };
        let slabs = self.model.states().into_iter().map(slab).collect::<Result<_>>();
        self.slabs = slabs.with_context(|| {
            let size = ByteSize(cache.bytes(sizes) as u64);
            format!("cannot allocate {size} for the pools; lower --kv-tokens, --kv-memory or --state-slots")
        })?;
        rest_if(self.may_rest())?;
        Ok(memory::reset_peak_memory()?)
    }

    fn peak_memory(&self) -> Result<usize> {
        Ok(memory::peak_memory()?.saturating_sub(self.others_bytes))
    }

    fn forward(&mut self, input: &ForwardBatch) -> Result<StepId> {
        let plan = input.plan;
        self.copy_blocks(&plan.copies)?;
        let mut batch = Batch::new(&plan.rows, input.tokens.len())?;
        if let Some(vision) = &self.vision {
            batch.mm_embeddings = vision.embeddings(plan)?;
        }
        let tokens = self.token_ids(input)?;
        let hidden = self.model.forward(&tokens, &plan.rows, &batch, &mut self.slabs)?;
        let pooled = self.model.pooler.as_ref().map(|pooler| pooler.launch(&hidden, &plan.rows));
        let of_row = |row: &Row| repeat_n(row.variant.adapter, row.input.token_count());
        let mut step = Step {
            hidden,
            adapters: plan.rows.iter().flat_map(of_row).collect(),
            logits: None,
            has_drafts: plan.has_drafts(),
            sampled: None,
            pooled: pooled.transpose()?.flatten(),
            fences: self.slabs.iter().map(|slab| slab.fence().clone()).collect(),
        };
        if !input.logits_indices.is_empty() {
            step.logits = Some(self.logits(&step, &input.logits_indices)?);
        }
        // CUDA's kernels are already queued, and each evaluation leaves a gap between them.
        if !self.backend.launches_at_once() {
            transforms::async_eval(step.logits.iter().chain(&step.fences))?;
        }

        let id = StepId(self.next_step);
        self.next_step += 1;
        self.steps.insert(id, step);
        Ok(id)
    }

    fn sample(&mut self, step: StepId, inputs: Vec<SamplingInput>) -> Result<()> {
        let step = self.steps.get_mut(&step).context(UNKNOWN_STEP)?;
        step.sampled =
            step.logits.as_ref().map(|it| self.sampler.launch(it, inputs)).transpose()?;
        step.logits.take_if(|_| !step.has_drafts);
        // One stream runs in order, so once the tokens have come, the slabs are written too.
        if step.sampled.is_some() && self.backend.launches_at_once() {
            step.fences.clear();
        }
        Ok(transforms::async_eval(&step.fences)?)
    }

    fn wait(&mut self, step: StepId) -> Result<Vec<Option<SampledToken>>> {
        let step = self.steps.get_mut(&step).context(UNKNOWN_STEP)?;
        let sampled = step.sampled.take().map(PendingTokens::read).transpose()?;
        transforms::eval(&std::mem::take(&mut step.fences))?;
        self.check_cpu_stream()?;
        Ok(sampled.unwrap_or_default())
    }

    fn pooled(&mut self, step: StepId) -> Result<Vec<Vec<f32>>> {
        let pending = self.steps.get_mut(&step).context(UNKNOWN_STEP)?.pooled.take();
        let pooler = self.model.pooler.as_ref().zip(pending);
        pooler.map_or(Ok(Vec::new()), |(pooler, pending)| pooler.read(pending))
    }

    fn sample_rows(
        &mut self,
        step: StepId,
        rows: &[u32],
        inputs: Vec<SamplingInput>,
    ) -> Result<Vec<Option<SampledToken>>> {
        let logits = self.step(step)?.logits.as_ref().context("the step has no drafts")?;
        let chosen = self.gather.rows(logits, &self.backend.upload(rows)?)?;
        self.sampler.launch(&chosen, inputs)?.read()
    }

    fn sample_tokens(
        &mut self,
        step: StepId,
        logits_indices: &[u32],
        inputs: Vec<SamplingInput>,
    ) -> Result<Vec<Option<SampledToken>>> {
        let logits = self.logits(self.step(step)?, logits_indices)?;
        let sampled = self.sampler.launch(&logits, inputs)?.read()?;
        self.check_cpu_stream()?;
        Ok(sampled)
    }

    fn release(&mut self, step: StepId) {
        self.steps.remove(&step);
        // A device that has failed says so again at the next step.
        _ = rest_if(self.may_rest());
    }

    fn vision_cost(&self, tokens: usize) -> u64 {
        self.vision.as_ref().map_or(0, |vision| vision.cost(tokens))
    }

    fn encode_images(
        &mut self,
        plan: VisionPlan,
        image_of: &dyn Fn(SeqId, usize) -> Arc<Image>,
    ) -> Result<()> {
        self.vision.as_mut().context(NO_VISION)?.run(plan, image_of)?;
        rest_if(self.may_rest())
    }

    fn warm_up_vision(&mut self) -> Result<()> {
        self.vision.as_ref().context(NO_VISION)?.warm_up()
    }

    fn copier(&mut self) -> Option<Box<dyn CacheCopier + '_>> {
        let may_rest = self.may_rest();
        let (transfers, slabs) = (self.transfers.as_mut()?, &mut self.slabs);
        Some(Box::new(Copier { transfers, slabs, may_rest }))
    }
}

const UNKNOWN_STEP: &str = "the step is not in flight";
const NO_VISION: &str = "the model has no vision encoder";

impl MlxExecutor {
    pub fn new(
        backend: Backend,
        mut model: Model,
        info: ModelInfo,
        batching: VisionBatching,
        others_bytes: usize,
        release: ReleaseOnDrop,
    ) -> Result<Self> {
        Ok(Self {
            steps: BTreeMap::new(),
            next_step: 0,
            slabs: Vec::new(),
            transfers: None,
            vision: model.tower.take().map(|it| VisionEncoder::new(backend.clone(), it, batching)),
            sampler: backend.sampler(info.vocab_size)?,
            concat: backend.concat()?,
            gather: backend.gather()?,
            model,
            info,
            backend,
            others_bytes,
            _release: release,
        })
    }

    pub fn with_transfers(mut self, memory: Option<&TransferMemory>) -> Result<Self> {
        self.transfers = memory.map(|it| SlabCopier::new(&self.backend, it)).transpose()?;
        Ok(self)
    }

    fn step(&self, step: StepId) -> Result<&Step> {
        self.steps.get(&step).context(UNKNOWN_STEP)
    }

    fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<()> {
        if copies.is_empty() {
            return Ok(());
        }
        for (state, slab) in self.model.states().into_iter().zip(&mut self.slabs) {
            let own =
                Vec::from_iter(copies.iter().copied().filter(|it| Some(it.pool) == slab.pool));
            if !own.is_empty() {
                state.copy_blocks(&own, slab)?;
            }
        }
        Ok(())
    }

    /// The step's token ids. Those that the previous step samples never visit the host.
    fn token_ids(&self, input: &ForwardBatch) -> Result<Array> {
        let previous = input.previous.map(|step| self.step(step)).transpose()?;
        let pending = previous.and_then(|step| step.sampled.as_ref());
        let count = input.tokens.len();
        let (mut known, mut sources) = (vec![0; count], Vec::from_iter(0..count as u32));
        for (at, &token) in input.tokens.iter().enumerate() {
            match token {
                InputToken::Known(id) => known[at] = id,
                InputToken::Sampled(row) => {
                    let pending = pending.context("the previous step samples nothing")?;
                    sources[at] = (count + pending.token_index(row as usize)) as u32;
                }
            }
        }
        let known = self.backend.upload(&known)?;
        let Some(pending) = pending else { return Ok(known) };
        let all =
            self.concat.columns(&[known.expand_dims(0)?, pending.on_device().expand_dims(0)?])?;
        let tokens = self.gather.rows(&all.reshape(&[-1, 1])?, &self.backend.upload(&sources)?)?;
        Ok(tokens.squeeze_axes(&[1])?)
    }

    fn logits(&self, step: &Step, indices: &[u32]) -> Result<Array> {
        let hidden = self.gather.rows(&step.hidden, &self.backend.upload(indices)?)?;
        let adapters = indices.iter().map(|&index| step.adapters[index as usize]).collect();
        self.model.logits(&hidden, &adapters)
    }

    fn may_rest(&self) -> bool {
        self.steps.is_empty() && self.backend.device() == Device::Gpu
    }

    /// A CPU kernel that has failed may say so only when its whole stream is waited for.
    fn check_cpu_stream(&self) -> Result<()> {
        if self.backend.device() == Device::Cpu { slabserve_kernels::synchronize() } else { Ok(()) }
    }
}

impl Drop for MlxExecutor {
    /// Queued work may still be using the slabs and the pinned buffers.
    fn drop(&mut self) {
        _ = slabserve_kernels::synchronize();
    }
}
