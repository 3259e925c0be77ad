//! From a folder and the flags to a loop that is ready to step.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytesize::ByteSize;
use slabserve_kernels::{Backend, Settings};
use slabserve_models::Blueprint;
use slabserve_scheduler::{BLOCK_TOKENS, Config, Scheduler};

use super::buckets::Buckets;
use super::capacity::{Capacity, Demand, Memory};
use super::drafting::{DraftOutline, Drafter, Pace};
use super::encoder::Encoder;
use super::options::{EngineOptions, StepLimits};
use super::queue_clock::QueueClock;
use super::runner::Runner;
use super::step_loop::StepLoop;
use super::warm_up::warm_up;

pub fn load(dir: &Path, options: &EngineOptions) -> Result<StepLoop> {
    let began = Instant::now();
    let open =
        if options.random_weights { Blueprint::with_random_weights } else { Blueprint::open };
    let blueprint = options.shape(open(dir)?)?;
    let backend = Backend::open(Settings {
        device: options.hardware.device(),
        tuned: options.is_tuned(),
        threads: options.hardware.threads(),
        float: blueprint.float(),
    })?
    .with_kv(options.kv());

    let StepLimits { parallel, step_tokens, cache_limit } =
        options.step_limits(backend.device(), backend.is_tuned())?;
    let pace = Pace::new(&options.drafts, backend.device(), backend.runs_ahead(), step_tokens);
    let backend = backend.with_draft_room(pace.longest);
    let outline = blueprint.outline(&backend)?;
    let draft = DraftOutline::new(options, open, &backend, &outline, parallel)?;
    let weight_bytes = outline.weight_bytes
        + outline.adapter_bytes
        + draft.as_ref().map_or(0, |it| it.fixed_bytes);
    let formats = outline.formats.clone();
    drop(outline);
    let memory = Memory::measure(backend.device())?;
    let capacity = Capacity::new(memory, backend.is_tuned(), weight_bytes, cache_limit)?;
    mlx_rs::memory::set_cache_limit(cache_limit)?;
    let mut model = blueprint.load(&backend)?;
    let context = options.context(model.context);
    if context > model.context {
        tracing::warn!("--ctx-size is {context}, but the model was made for {}", model.context);
    }
    let limits = options.encoder_limits(backend.device());
    let picture_values = model.tower.as_ref().map_or(0, |tower| limits.values(tower, context));
    let encoder = model.tower.take().map(|tower| Encoder::new(backend.clone(), tower, limits));
    let vocabulary = model.vocabulary_size();
    let short_context = model.short_context;
    let mut runner =
        Runner::new(backend.clone(), model, Buckets::new(backend.device(), step_tokens))?;
    runner.encoder = encoder;
    runner.adapters = options.adapters.all().count();
    let loaded = Instant::now();

    let mut draft_model = draft.as_ref().map(|draft| draft.load(step_tokens)).transpose()?;
    let pools = runner.pools().beside(draft.as_ref().map(|draft| &draft.pools));
    let warm_rows = parallel.min(capacity.scratch_slots(runner.pools()));
    let peak = warm_up(&mut runner, warm_rows)?;
    let peak = peak.saturating_add(picture_values.saturating_mul(backend.activation_bytes()));
    let sizes =
        capacity.pool_sizes(options, &pools, Demand { peak, parallel, context, step_tokens })?;
    runner.allocate(sizes)?;
    draft_model.as_mut().map(|model| model.allocate(sizes.blocks)).transpose()?;
    let scheduler = Scheduler::new(Config {
        pools: runner.pools().configs(sizes.blocks),
        state_slots: runner.pools().is_recurrent().then_some(sizes.slots),
        prefix_cache: !options.no_prefix_cache,
        max_running: parallel,
        step_tokens: runner.pools().fitting_step(sizes, step_tokens, context),
        max_waiting: options.max_queue,
        max_sequence_tokens: context,
    })?
    .with_encoder(limits.scheduling)
    .with_short_context(short_context);
    tracing::info!(
        "loaded {} of {formats} weights on the {backend} in {:.1?}, warmed up in {:.1?}; \
         {} tokens of KV and {} state slots take {}",
        ByteSize(weight_bytes as u64),
        loaded - began,
        loaded.elapsed(),
        sizes.blocks * BLOCK_TOKENS,
        sizes.slots,
        ByteSize(pools.bytes(sizes) as u64),
    );
    let queue_clock = QueueClock::new(Duration::from_secs(options.queue_seconds.get()));
    let drafter = Drafter::new(&options.drafts, pace, draft_model, vocabulary);
    Ok(StepLoop::new(scheduler, runner, drafter, queue_clock, vocabulary))
}
