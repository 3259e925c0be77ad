//! What serving a model would take, found without reading a weight.

use std::fmt;
use std::path::Path;

use anyhow::Result;
use bytesize::ByteSize;
use slabserve_kernels::{Backend, Device, Settings};
use slabserve_models::{Blueprint, Outline};
use slabserve_scheduler::BLOCK_TOKENS;

use super::capacity::{Capacity, Demand, Memory};
use super::drafting::{DraftOutline, Pace};
use super::options::{EngineOptions, StepLimits};
use super::pools::{PoolSizes, Pools};

/// Code, libraries and threads, as measured.
const HOST_PROGRAM_BYTES: usize = 30 << 20;
/// The driver's context and cuBLAS.
const GPU_PROGRAM_BYTES: usize = 800 << 20;
/// The tokenizer's tables.
const BYTES_A_WORD: usize = 500;

/// How many arrays as large as the widest layer's output are alive at once, as measured.
const HOST_WIDE_ARRAYS: usize = 2;
/// MLX queues hundreds of operations on a GPU, and each has its output from the start.
const GPU_WIDE_ARRAYS: usize = 160;

pub struct Estimate {
    device: Device,
    formats: String,
    weights: usize,
    adapters: usize,
    /// Its weights and slots.
    draft_model: Option<usize>,
    pools: Pools,
    sizes: PoolSizes,
    activations: usize,
    limits: StepLimits,
    program: usize,
    context: usize,
}

/// `free` replaces the device's own free memory, in order to plan for another machine.
pub fn estimate(dir: &Path, options: &EngineOptions, free: Option<ByteSize>) -> Result<Estimate> {
    let open = |dir: &Path| Blueprint::open(dir).or_else(|_| Blueprint::with_random_weights(dir));
    let blueprint = options.shape(open(dir)?)?;
    let (device, float) = (options.hardware.device(), blueprint.float());
    let is_tuned = options.is_tuned();
    let backend = Backend::open(Settings { device: Device::Cpu, tuned: true, threads: 1, float })?
        .with_kv(options.kv());
    let limits = options.step_limits(device, is_tuned)?;
    let pace = Pace::new(&options.drafts, device, false, limits.step_tokens);
    let backend = backend.with_draft_room(pace.longest);
    let outline = blueprint.outline(&backend)?;
    let draft = DraftOutline::new(options, open, &backend, &outline, limits.parallel)?;
    let draft_model = draft.as_ref().map(|draft| draft.fixed_bytes);
    let Outline { model, weight_bytes: weights, adapter_bytes: adapters, formats, widest } =
        outline;

    let (activation_bytes, wide_arrays, program) = match device {
        Device::Cpu => {
            let program = HOST_PROGRAM_BYTES + BYTES_A_WORD * model.vocabulary_size();
            (size_of::<f32>(), HOST_WIDE_ARRAYS, program)
        }
        Device::Gpu => (float.bytes(), GPU_WIDE_ARRAYS, GPU_PROGRAM_BYTES),
    };
    let logits = limits.parallel.min(limits.step_tokens) * model.vocabulary_size();
    let pictures = (model.tower.as_ref()).map_or(0, |tower| {
        options.encoder_limits(device).values(tower, options.context(model.context))
    });
    let activations = pictures
        .saturating_add(wide_arrays * limits.step_tokens * widest + logits)
        .saturating_mul(activation_bytes);

    let memory = match free {
        Some(free) => Memory::given(device, free.as_u64().try_into()?),
        None => Memory::measure(device)?,
    };
    let fixed = weights + adapters + draft_model.unwrap_or(0);
    let capacity = Capacity::new(memory, is_tuned, fixed, limits.cache_limit)?;
    let pools = Pools::of(&model.states()).beside(draft.as_ref().map(|draft| &draft.pools));
    let context = options.context(model.context);
    let demand = Demand {
        peak: fixed + activations,
        parallel: limits.parallel,
        context,
        step_tokens: limits.step_tokens,
    };
    let sizes = capacity.pool_sizes(options, &pools, demand)?;
    Ok(Estimate {
        device,
        formats,
        weights,
        adapters,
        draft_model,
        pools,
        sizes,
        activations,
        limits,
        program,
        context,
    })
}

impl Estimate {
    fn parts(&self) -> Vec<(&'static str, usize, String)> {
        let (PoolSizes { blocks, slots }, pools) = (self.sizes, &self.pools);
        let each = |count, what, bytes: usize| match count {
            0 => String::new(),
            _ => format!("{count} {what} of {}", ByteSize(bytes as u64)),
        };
        let tokens = each(blocks * BLOCK_TOKENS, "tokens", pools.block_bytes / BLOCK_TOKENS);
        let mut parts = vec![
            ("weights", self.weights, self.formats.clone()),
            ("KV pool", blocks * pools.block_bytes, tokens),
            ("state slots", slots * pools.slot_bytes, each(slots, "slots", pools.slot_bytes)),
            (
                "activations",
                self.activations,
                format!("steps of {} tokens", self.limits.step_tokens),
            ),
            ("MLX's cache", self.limits.cache_limit, "at most".into()),
            ("program", self.program, String::new()),
        ];
        parts.splice(
            1..1,
            self.draft_model.map(|bytes| ("draft model", bytes, "its KV is in the pool".into())),
        );
        parts.splice(1..1, (self.adapters > 0).then(|| ("adapters", self.adapters, String::new())));
        parts
    }

    fn sequences_of(&self, tokens: usize) -> usize {
        let step_tokens =
            self.pools.fitting_step(self.sizes, self.limits.step_tokens, self.context);
        self.pools.sequences_of(tokens, self.sizes, step_tokens).min(self.limits.parallel)
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let parts = self.parts();
        let total =
            parts.iter().fold(0, |total: usize, (_, bytes, _)| total.saturating_add(*bytes));
        let total = ("total", total, format!("on the {}, with the pools full", self.device));
        for (name, bytes, detail) in parts.into_iter().chain([total]) {
            let line = format!("{name:<12}{:>10} MiB  {detail}", (bytes + (1 << 19)) >> 20);
            writeln!(f, "{}", line.trim_end())?;
        }
        writeln!(f, "\nsequences at once, with --parallel {}:", self.limits.parallel)?;
        let lengths = std::iter::successors(Some(512), |&tokens: &usize| tokens.checked_mul(4));
        for tokens in lengths.take_while(|&tokens| tokens < self.context).chain([self.context]) {
            writeln!(f, "{:>6} of {tokens} tokens", self.sequences_of(tokens))?;
        }
        Ok(())
    }
}
