//! Wires an executor to an engine: from a model folder and the flags to a running loop.

mod adapters;
mod args;
mod config;
mod estimate;
mod memory;
#[cfg(test)]
mod tests;
mod tiers;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
pub use args::{DeviceArgs, EngineArgs};
use bytesize::ByteSize;
pub use estimate::{Machine, estimate};
pub use memory::total_host_memory;
use slabserve_core::BLOCK_TOKENS;
use slabserve_engine::{
    DeviceMemory, DeviceProfile, EngineBuilder, EngineHandle, EngineThread, StepLoop, TierSettings,
};
use slabserve_executor::{ExecutorConfig, ExecutorLoader, LoadFormat};
use slabserve_frontend::telemetry::{
    EngineMeter, ModelLabel, record_kernel_fallbacks, tenant_name,
};
use slabserve_frontend::text::Tokenizer;
use tiers::SharedTiers;
use tracing::subscriber::{NoSubscriber, with_default};

/// The device that all models run on: its thread, its defaults and its memory.
#[derive(Clone)]
pub struct SharedDevice {
    pub thread: EngineThread,
    pub profile: DeviceProfile,
    /// Measured once, before any model takes some of it.
    memory: Arc<OnceLock<DeviceMemory>>,
    /// Opened with the first model that uses them.
    tiers: Arc<OnceLock<SharedTiers>>,
}

impl SharedDevice {
    pub async fn start(args: &EngineArgs) -> Result<Self> {
        args.tiers.settings()?;
        let thread = EngineThread::spawn(Duration::from_secs(args.stall_seconds.get()))?;
        let args = args.clone();
        let profile = move || {
            let can_wire = args.hardware.device().is_metal();
            ensure!(can_wire || !args.wire_memory, "--wire-memory is only for a Mac's GPU");
            config::own_profile(&args)
        };
        Ok(Self {
            profile: thread.run(profile).await?,
            thread,
            memory: Arc::default(),
            tiers: Arc::default(),
        })
    }

    /// Plans as if this were a Mac with this much memory, so that its defaults can run anywhere.
    pub fn like_a_mac(self, bytes: usize) -> Self {
        let memory = Arc::new(memory::of_mac(bytes).into());
        Self { profile: DeviceProfile::mac(bytes), memory, ..self }
    }

    /// Finds what the model in `dir` would take, and most of its faults, without reading a weight.
    /// The weights need not be there yet if `is_config_enough`.
    pub async fn describe(
        &self,
        dir: PathBuf,
        args: EngineArgs,
        is_config_enough: bool,
    ) -> Result<(EngineBuilder, DeviceMemory)> {
        let this = self.clone();
        let describe = move || {
            let (config, mut executor_config) = args.resolve(&this.profile)?;
            if is_config_enough {
                executor_config.load_format = LoadFormat::StoredOrRandom;
            }
            let (model, draft) = open(&dir, &args, executor_config)?;
            let memory = this.memory(&args)?;
            Ok((args.builder(config, &this.profile, &model, draft.as_ref(), memory)?, memory))
        };
        // Loading will give any warnings.
        self.thread.run(|| with_default(NoSubscriber::new(), describe)).await
    }

    /// Resolves once the model in `dir` is loaded and warm. The other models wait only for its warm-up.
    pub async fn load(
        &self,
        dir: PathBuf,
        args: EngineArgs,
        label: ModelLabel,
        max_pool_bytes: Option<usize>,
    ) -> Result<EngineHandle> {
        let this = self.clone();
        self.thread
            .load(move |give_turn| this.load_here(&dir, &args, label, max_pool_bytes, give_turn))
            .await
    }

    fn load_here(
        &self,
        dir: &Path,
        args: &EngineArgs,
        label: ModelLabel,
        max_pool_bytes: Option<usize>,
        give_turn: &dyn Fn(),
    ) -> Result<StepLoop> {
        let began = Instant::now();
        let (mut config, executor_config) = args.resolve(&self.profile)?;
        config.cache.max_pool_bytes = max_pool_bytes;
        let settings = args.tiers.settings()?.filter(|_| config.cache.prefix_caching);
        let files = settings.as_ref().map(|_| tiers::model_files(dir, args)).transpose()?;
        let (mut model, draft) = open(dir, args, executor_config)?;
        let memory = self.memory(args)?;
        let builder = args.builder(config, &self.profile, &model, draft.as_ref(), memory)?;

        let settings = settings.filter(|_| !model.info().cache.is_stateless());
        let tiers = settings.map(|settings| self.tiers(&settings, args)).transpose()?;
        tiers.iter().for_each(|tiers| model.set_transfer_memory(tiers.memory.clone()));
        let executor = model.load(give_turn)?;
        let draft_executor = draft.as_ref().map(|draft| draft.load(give_turn)).transpose()?;
        let loaded = Instant::now();
        let (mut step_loop, sizes) =
            builder.start(executor, draft_executor, EngineMeter::logger(label.clone()))?;
        record_kernel_fallbacks(model.take_kernel_fallbacks());
        // Only the warm-up settles which kernels run.
        if let Some((tiers, files)) = tiers.zip(files) {
            let identity = tiers.identity(&files, &model, give_turn)?;
            step_loop.use_tiers(tiers.store.clone(), identity, tenant_name);
        }
        tracing::info!(
            model = label.is_on_all_series.then_some(&*label.name),
            "loaded {} of {} weights on the {} in {:.1?}, warmed up in {:.1?}; \
             {} tokens of KV and {} state slots take {}",
            ByteSize(builder.weight_bytes() as u64),
            model.info().footprint.formats,
            model.backend_name(),
            loaded - began,
            loaded.elapsed(),
            sizes.blocks * BLOCK_TOKENS,
            sizes.slots,
            ByteSize(builder.pool_bytes(sizes) as u64),
        );
        if args.wire_memory {
            tracing::info!("wired {}", ByteSize(slabserve_kernels::wire_memory()? as u64));
        }
        Ok(step_loop)
    }

    /// A model must have opened the device first.
    fn memory(&self, args: &EngineArgs) -> Result<DeviceMemory> {
        if let Some(&memory) = self.memory.get() {
            return Ok(memory);
        }
        let device = args.hardware.device();
        let measured = args.tiers.memory_left(device, memory::measure(device)?)?;
        Ok(*self.memory.get_or_init(|| measured))
    }

    fn tiers(&self, settings: &TierSettings, args: &EngineArgs) -> Result<&SharedTiers> {
        if let Some(tiers) = self.tiers.get() {
            return Ok(tiers);
        }
        let opened = SharedTiers::open(settings, args.hardware.device(), self.memory(args)?)?;
        Ok(self.tiers.get_or_init(|| opened))
    }
}

/// Linux's link still leads to this version after an upgrade has replaced the file.
pub fn this_program() -> std::io::Result<PathBuf> {
    let link = Path::new("/proc/self/exe");
    if link.exists() { Ok(link.into()) } else { std::env::current_exe() }
}

/// Fails if a model could not be served. It needs neither the weights nor the device.
pub fn check(dir: &Path) -> Result<()> {
    slabserve_executor::check_model(dir)?;
    Tokenizer::load(dir).map(drop)
}

/// Opens the model, and its draft model if the flags name one.
fn open(
    dir: &Path,
    args: &EngineArgs,
    config: ExecutorConfig,
) -> Result<(ExecutorLoader, Option<ExecutorLoader>)> {
    let model = ExecutorLoader::open(dir, config)?;
    let draft = args.drafts.draft_model.as_ref().filter(|_| args.drafts.draft_max > 0);
    let draft = draft.map(|dir| model.open_draft(dir)).transpose();
    Ok((model, draft.context("cannot use the draft model")?))
}
