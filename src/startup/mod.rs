//! What the flags and a model's headers settle before any weight is read. Loading and the estimate
//! both start here, so they cannot disagree.

use std::path::Path;

use anyhow::Result;
use slabserve_kernels::{Backend, Device, Settings};
use slabserve_models::{ModelLoader, ModelSummary};

use super::capacity::{Capacity, Demand, Memory};
use super::drafting::{DraftOutline, Pace};
use super::options::{EngineOptions, StepLimits};
use super::pools::Pools;

pub struct Setup {
    pub target: Target,
    pub blueprint: ModelLoader,
    pub backend: Backend,
    pub draft: Option<DraftOutline>,
    pub pace: Pace,
    pub limits: StepLimits,
    pub context: usize,
    /// With the draft model's share of each block.
    pub pools: Pools,
    pub footprint: Footprint,
}

/// Where the model is to run, which for an estimate need not be where `backend` is.
#[derive(Clone, Copy)]
pub struct Target {
    pub device: Device,
    pub is_tuned: bool,
}

pub struct Footprint {
    pub weight_bytes: usize,
    pub adapter_bytes: usize,
    /// Its weights and slots.
    pub draft_bytes: Option<usize>,
    /// These two are as in [`ModelSummary`].
    pub formats: String,
    pub widest: usize,
    pub vocabulary: usize,
    /// How many values the vision encoder holds.
    pub picture_values: usize,
}

type Open = fn(&Path) -> Result<ModelLoader>;

impl Setup {
    pub fn to_load(dir: &Path, options: &EngineOptions) -> Result<Self> {
        let open: Open = if options.random_weights {
            ModelLoader::with_random_weights
        } else {
            ModelLoader::open
        };
        let blueprint = options.shape(open(dir)?)?;
        let device = options.hardware.device();
        let backend = Backend::open(Settings {
            device,
            tuned: options.is_tuned(),
            threads: options.hardware.threads(),
            float: blueprint.float_on(device),
        })?;
        let target = Target { device: backend.device(), is_tuned: backend.is_tuned() };
        Self::new(options, open, blueprint, backend, target)
    }

    /// It needs neither the weights nor the device.
    pub fn to_estimate(dir: &Path, options: &EngineOptions) -> Result<Self> {
        let open: Open =
            |dir| ModelLoader::open(dir).or_else(|_| ModelLoader::with_random_weights(dir));
        let blueprint = options.shape(open(dir)?)?;
        let target = Target { device: options.hardware.device(), is_tuned: options.is_tuned() };
        let settings =
            Settings { device: Device::Cpu, tuned: true, threads: 1, float: blueprint.float() };
        Self::new(options, open, blueprint, Backend::open(settings)?, target)
    }

    fn new(
        options: &EngineOptions,
        open: Open,
        blueprint: ModelLoader,
        backend: Backend,
        target: Target,
    ) -> Result<Self> {
        let limits = options.step_limits(target.device, target.is_tuned)?;
        let pace =
            Pace::new(&options.drafts, target.device, backend.runs_ahead(), limits.step_tokens);
        let backend = backend.with_kv(options.kv()).with_draft_room(pace.longest);
        let outline = blueprint.dry_run(&backend)?;
        let draft = DraftOutline::new(&options.drafts, open, &backend, &outline, limits.parallel)?;

        let ModelSummary { model, weight_bytes, adapter_bytes, formats, widest } = outline;
        let context = options.context(model.context);
        model.check_context(context)?;
        let pools = Pools::of(&model.states()).beside(draft.as_ref().map(|draft| &draft.pools));
        let picture_values = model.tower.as_ref().map(|it| limits.encoder.values(it, context));
        let footprint = Footprint {
            weight_bytes,
            adapter_bytes,
            draft_bytes: draft.as_ref().map(|draft| draft.fixed_bytes),
            formats,
            widest,
            vocabulary: model.vocabulary_size(),
            picture_values: picture_values.unwrap_or(0),
        };
        Ok(Self { target, blueprint, backend, draft, pace, limits, context, pools, footprint })
    }

    /// Refuses weights that do not fit `memory`.
    pub fn capacity(&self, memory: Memory) -> Result<Capacity> {
        let weights = self.footprint.fixed_bytes();
        Capacity::new(memory, self.target.is_tuned, weights, self.limits.cache_limit)
    }

    /// For a model that takes `peak` bytes beside its pools.
    pub fn demand(&self, peak: usize) -> Demand {
        let StepLimits { parallel, step_tokens, .. } = self.limits;
        Demand { peak, parallel, context: self.context, step_tokens }
    }
}

impl Footprint {
    pub fn fixed_bytes(&self) -> usize {
        self.weight_bytes.saturating_add(self.adapter_bytes + self.draft_bytes.unwrap_or(0))
    }
}
