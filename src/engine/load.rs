//! From a folder and the flags to a loop that is ready to step.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use bytesize::ByteSize;
use slabserve_kernels::{Backend, Device, Settings};
use slabserve_models::Blueprint;
use slabserve_scheduler::{BLOCK_TOKENS, Config, Scheduler};

use super::buckets::Buckets;
use super::capacity::Capacity;
use super::options::{EngineOptions, Kernels};
use super::runner::Runner;
use super::step_loop::StepLoop;
use super::warm_up::warm_up;

pub fn load(dir: &Path, options: &EngineOptions) -> Result<StepLoop> {
    let began = Instant::now();
    let open =
        if options.random_weights { Blueprint::with_random_weights } else { Blueprint::open };
    let blueprint = open(dir)?;
    let sizes = blueprint.sizes();
    let backend = Backend::open(Settings {
        device: options.hardware.device(),
        tuned: options.kernels == Kernels::Tuned,
        threads: options.hardware.threads(),
        float: blueprint.float(),
    })?;

    let (parallel, step_tokens, cache_limit) = match backend.device() {
        Device::Cpu => (32, 256, ByteSize::mib(32)),
        Device::Gpu => (256, if backend.is_tuned() { 2048 } else { 512 }, ByteSize::gib(2)),
    };
    let parallel = options.parallel.unwrap_or(parallel);
    let step_tokens = options.batch_size.unwrap_or(step_tokens);
    let cache_limit = usize::try_from(options.mlx_cache_limit.unwrap_or(cache_limit).as_u64())?;
    let context = if options.ctx_size == 0 { sizes.context } else { options.ctx_size };
    if context > sizes.context {
        tracing::warn!("--ctx-size is {context}, but the model was made for {}", sizes.context);
    }

    let capacity = Capacity::measure(&backend, blueprint.weight_bytes(), cache_limit)?;
    mlx_rs::memory::set_cache_limit(cache_limit)?;
    let buckets = Buckets::new(backend.device(), step_tokens);
    let mut runner =
        Runner::new(backend.clone(), blueprint.load(&backend)?, sizes.vocabulary, buckets)?;
    let loaded = Instant::now();
    warm_up(&mut runner, parallel)?;

    let blocks = capacity.pool_blocks(options, runner.block_bytes(), parallel, context)?;
    runner.allocate(blocks)?;
    let scheduler = Scheduler::new(Config {
        blocks,
        max_running: parallel,
        step_tokens,
        max_waiting: options.max_queue,
        max_sequence_tokens: context,
        states: runner.state_kinds(),
    })?;
    tracing::info!(
        "loaded {} of {:?} weights on the {} in {:.1?}, warmed up in {:.1?}; the KV pool holds {} tokens in {}",
        ByteSize(blueprint.weight_bytes() as u64),
        blueprint.float(),
        backend,
        loaded - began,
        loaded.elapsed(),
        blocks * BLOCK_TOKENS,
        ByteSize((blocks * runner.block_bytes()) as u64),
    );
    Ok(StepLoop::new(scheduler, runner, sizes.vocabulary))
}
