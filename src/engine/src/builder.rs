//! From settings and a model's description to a loop that is ready to step. Starting and the
//! estimate both begin here, so they cannot disagree.

use anyhow::{Result, ensure};
use slabserve_core::{Executor, ModelInfo, PoolSizes};
use slabserve_scheduler::{Scheduler, SchedulerConfig};

use crate::batch::Buckets;
use crate::memory::{MemoryPlan, pools};
use crate::pipeline::Pipeline;
use crate::request::Limits;
use crate::requests::Requests;
use crate::speculation::{DraftModel, DraftModelConfig, Proposer};
use crate::warm_up::warm_up;
use crate::workers::{SamplingWorkers, ThreadPool};
use crate::{
    DeviceMemory, EngineConfig, Estimate, MemoryNeeds, MemoryPolicy, StatLogger, StepLoop,
};

pub struct EngineBuilder {
    memory: MemoryPlan,
    draft: Option<DraftModelConfig>,
}

impl EngineBuilder {
    /// Refuses a draft model that does not fit the model, and weights that do not fit the device.
    /// No weight has to be read for that.
    pub fn new(
        config: EngineConfig,
        model: ModelInfo,
        draft: Option<&ModelInfo>,
        device: DeviceMemory,
    ) -> Result<Self> {
        ensure!(
            draft.is_none_or(|draft| draft.generates() && model.generates()),
            "--draft-model needs two models that generate text"
        );
        let draft = draft.map(|draft| DraftModelConfig::new(&config, draft, &model)).transpose()?;
        Ok(Self { memory: MemoryPlan::new(config, model, draft.as_ref(), device)?, draft })
    }

    pub fn estimate(&self) -> Result<Estimate<'_>> {
        Estimate::new(&self.memory)
    }

    pub fn memory_policy(&self) -> &MemoryPolicy {
        &self.memory.config.memory
    }

    pub fn needs(&self, is_on_demand: bool) -> Result<MemoryNeeds> {
        MemoryNeeds::new(&self.memory, is_on_demand)
    }

    /// The pools, and the limits that follow, if this many bytes are there for them.
    pub fn limits_within(&self, pool_bytes: usize) -> Result<(PoolSizes, Limits)> {
        let MemoryPlan { config, model, .. } = &self.memory;
        let sizes = self.memory.sizes_within(pool_bytes)?;
        Ok((sizes, Limits::new(model, &self.scheduler_config(sizes), config.queue_timeout)))
    }

    /// Warms the executors up, gives the pools the memory that is left, and returns their sizes too.
    pub fn start(
        &self,
        executor: Box<dyn Executor>,
        draft_executor: Option<Box<dyn Executor>>,
        log: StatLogger,
    ) -> Result<(StepLoop, PoolSizes)> {
        let MemoryPlan { config, model, .. } = &self.memory;
        let warm_draft = |(executor, draft)| DraftModel::new(self.pipeline(executor, false), draft);
        let mut draft = draft_executor.zip(self.draft.clone()).map(warm_draft).transpose()?;
        let mut pipeline = self.pipeline(executor, config.overlap);
        let peak = warm_up(&mut pipeline, config.max_num_seqs.min(self.memory.scratch_slots()))?;

        // Without padding, the warm-up never runs the largest step.
        let peak = if config.pad_batches { peak } else { peak.max(self.memory.estimated_peak()) };
        let sizes = self.memory.pool_sizes(peak)?;
        pipeline.executor_mut().allocate_cache(sizes)?;
        if let Some(draft) = &mut draft {
            draft.allocate_cache(sizes.blocks)?;
        }
        let workers = SamplingWorkers::new(Box::new(ThreadPool::new()?));
        let requests = Requests::new(self.scheduler(sizes)?, workers, config.queue_timeout, log);
        let proposer = Proposer::new(config, draft, model.vocab_size);
        Ok((StepLoop { requests, pipeline, proposer, tiers: None }, sizes))
    }

    /// The bytes of all weights: the model's, its adapters' and the draft model's.
    pub fn weight_bytes(&self) -> usize {
        self.memory.fixed_bytes()
    }

    pub fn pool_bytes(&self, sizes: PoolSizes) -> usize {
        self.memory.cache.bytes(sizes)
    }

    fn pipeline(&self, executor: Box<dyn Executor>, overlap: bool) -> Pipeline {
        let memory = &self.memory;
        let buckets = memory.config.pad_batches.then(|| Buckets::up_to(memory.largest_step()));
        Pipeline::new(executor, buckets.unwrap_or_default(), overlap)
    }

    fn scheduler(&self, sizes: PoolSizes) -> Result<Scheduler> {
        let MemoryPlan { config, model, .. } = &self.memory;
        let scheduler = Scheduler::new(self.scheduler_config(sizes))?;
        Ok(scheduler.with_vision(config.vision).with_short_context(model.short_context))
    }

    fn scheduler_config(&self, sizes: PoolSizes) -> SchedulerConfig {
        let MemoryPlan { config, model, cache, .. } = &self.memory;
        SchedulerConfig {
            pools: pools::configs(cache, sizes.blocks),
            state_slots: cache.is_recurrent().then_some(sizes.slots),
            prefix_cache: config.cache.prefix_caching,
            max_num_seqs: config.max_num_seqs,
            max_batch_tokens: self.memory.max_batch_tokens(sizes),
            max_overrun_tokens: self.memory.max_overrun_tokens(),
            max_background_tokens: config.max_background_tokens,
            max_waiting: config.max_queue,
            max_sequence_tokens: config.context(model),
        }
    }
}
