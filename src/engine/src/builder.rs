//! From a folder and the flags to a loop that is ready to step.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytesize::ByteSize;
use slabserve_scheduler::{BLOCK_TOKENS, Config, Scheduler};

use super::capacity::Memory;
use super::drafting::Drafter;
use super::encoder::Encoder;
use super::options::EngineOptions;
use super::pools::PoolSizes;
use super::queue_clock::QueueClock;
use super::runner::Runner;
use super::setup::Setup;
use super::step_loop::StepLoop;
use super::warm_up::warm_up;

pub fn load(dir: &Path, options: &EngineOptions) -> Result<StepLoop> {
    let began = Instant::now();
    let setup = Setup::to_load(dir, options)?;
    let Setup { backend, limits, pools, footprint, .. } = &setup;
    let capacity = setup.capacity(Memory::measure(backend.device())?)?;
    mlx_rs::memory::set_cache_limit(limits.cache_limit)?;
    let mut runner = load_runner(&setup)?;
    let loaded = Instant::now();

    let mut draft = setup.draft.as_ref().map(|it| it.load(limits.step_tokens)).transpose()?;
    let peak = warm_up(&mut runner, limits.parallel.min(capacity.scratch_slots(pools)))?;
    let pictures = footprint.picture_values.saturating_mul(backend.activation_bytes());
    let sizes = capacity.pool_sizes(options, pools, setup.demand(peak.saturating_add(pictures)))?;
    runner.allocate(sizes)?;
    if let Some(draft) = &mut draft {
        draft.allocate(sizes.blocks)?;
    }
    let scheduler =
        scheduler(&setup, options, sizes)?.with_short_context(runner.model().short_context);
    tracing::info!(
        "loaded {} of {} weights on the {backend} in {:.1?}, warmed up in {:.1?}; \
         {} tokens of KV and {} state slots take {}",
        ByteSize(footprint.fixed_bytes() as u64),
        footprint.formats,
        loaded - began,
        loaded.elapsed(),
        sizes.blocks * BLOCK_TOKENS,
        sizes.slots,
        ByteSize(pools.bytes(sizes) as u64),
    );
    let queue_clock = QueueClock::new(Duration::from_secs(options.queue_seconds.get()));
    let drafter = Drafter::new(&options.drafts, setup.pace, draft, footprint.vocabulary);
    Ok(StepLoop::new(scheduler, runner, drafter, queue_clock))
}

fn load_runner(Setup { blueprint, backend, limits, context, .. }: &Setup) -> Result<Runner> {
    let mut model = blueprint.load(backend)?;
    if *context > model.context {
        tracing::warn!("--ctx-size is {context}, but the model was made for {}", model.context);
    }
    let encoder = model.tower.take().map(|it| Encoder::new(backend.clone(), it, limits.encoder));
    Runner::new(backend.clone(), model, encoder, limits.step_tokens)
}

fn scheduler(setup: &Setup, options: &EngineOptions, sizes: PoolSizes) -> Result<Scheduler> {
    let Setup { limits, context, ref pools, .. } = *setup;
    let config = Config {
        pools: pools.configs(sizes.blocks),
        state_slots: pools.is_recurrent().then_some(sizes.slots),
        prefix_cache: !options.no_prefix_cache,
        max_running: limits.parallel,
        step_tokens: pools.fitting_step(sizes, limits.step_tokens, context),
        max_waiting: options.max_queue,
        max_sequence_tokens: context,
    };
    Ok(Scheduler::new(config)?.with_encoder(limits.encoder.scheduling))
}
