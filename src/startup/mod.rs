//! Wires an executor to an engine: from a model folder and the flags to a running loop.

mod adapters;
mod args;
mod config;
mod memory;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
pub use args::{DeviceArgs, EngineArgs};
use bytesize::ByteSize;
pub use memory::total_host_memory;
use slabserve_core::BLOCK_TOKENS;
use slabserve_engine::{DeviceMemory, DeviceProfile, EngineBuilder, EngineHandle, StepLoop};
use slabserve_executor::{ExecutorConfig, ExecutorLoader, LoadFormat};
use slabserve_frontend::telemetry;
use slabserve_kernels::Device;

/// Resolves once the model in `dir` is loaded and warm.
pub async fn start(dir: PathBuf, args: EngineArgs) -> Result<EngineHandle> {
    let stall_timeout = Duration::from_secs(args.stall_seconds.get());
    EngineHandle::spawn(stall_timeout, move |inbox| {
        let device = args.hardware.device();
        let profile = config::profile(device, args.is_tuned() && device.has_tuned_kernels());
        load(&dir, &args, &profile)?.run(inbox)
    })
    .await
}

/// Loads and warms a model on this thread, which must be the one that runs the loop.
pub fn load(dir: &Path, args: &EngineArgs, profile: &DeviceProfile) -> Result<StepLoop> {
    let began = Instant::now();
    let (config, executor_config) = args.resolve(profile)?;
    let device = executor_config.device;
    let (model, draft) = open(dir, args, executor_config)?;
    let draft_info = draft.as_ref().map(ExecutorLoader::info);
    let builder =
        EngineBuilder::new(config, model.info().clone(), draft_info, memory::measure(device)?)?;

    let executor = model.load()?;
    let draft_executor = draft.as_ref().map(ExecutorLoader::load).transpose()?;
    let loaded = Instant::now();
    let (step_loop, sizes) =
        builder.start(executor, draft_executor, Box::new(telemetry::record))?;
    tracing::info!(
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
    Ok(step_loop)
}

/// Says what serving a model would take. It needs neither the weights nor the device, and `free`
/// replaces the device's own free memory in order to plan for another machine.
pub fn estimate(dir: &Path, args: &EngineArgs, free: Option<ByteSize>) -> Result<String> {
    let device = args.hardware.device();
    let (config, executor_config) = args.resolve(&config::profile(device, args.is_tuned()))?;
    let on_host = ExecutorConfig {
        device: Device::Cpu,
        tuned: true,
        threads: 1,
        load_format: LoadFormat::StoredOrRandom,
        ..executor_config
    };
    let (model, draft) = open(dir, args, on_host)?;
    let memory = match free.map(|free| free.as_u64().try_into()).transpose()? {
        Some(free) => DeviceMemory { total: free, available: free },
        None => memory::measure(device)?,
    };
    let draft_info = draft.as_ref().map(ExecutorLoader::info);
    let builder = EngineBuilder::new(config, model.info().clone(), draft_info, memory)?;
    Ok(builder.estimate()?.to_string())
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
