//! What serving a model would take, found without reading a weight.

use std::fmt;
use std::path::Path;

use anyhow::Result;
use bytesize::ByteSize;
use slabserve_kernels::Device;
use slabserve_scheduler::BLOCK_TOKENS;

use super::capacity::Memory;
use super::options::{EngineOptions, StepLimits};
use super::pools::{PoolSizes, Pools};
use super::setup::{Footprint, Setup};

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
    footprint: Footprint,
    pools: Pools,
    sizes: PoolSizes,
    activations: usize,
    limits: StepLimits,
    program: usize,
    context: usize,
}

/// `free` replaces the device's own free memory, in order to plan for another machine.
pub fn estimate(dir: &Path, options: &EngineOptions, free: Option<ByteSize>) -> Result<Estimate> {
    let setup = Setup::to_estimate(dir, options)?;
    let (device, footprint) = (setup.target.device, &setup.footprint);
    let (activation_bytes, wide_arrays, program) = match device {
        Device::Cpu => {
            let program = HOST_PROGRAM_BYTES + BYTES_A_WORD * footprint.vocabulary;
            (size_of::<f32>(), HOST_WIDE_ARRAYS, program)
        }
        Device::Gpu => (setup.blueprint.float().bytes(), GPU_WIDE_ARRAYS, GPU_PROGRAM_BYTES),
    };
    let StepLimits { parallel, step_tokens, .. } = setup.limits;
    let logits = parallel.min(step_tokens) * footprint.vocabulary;
    let activations = (footprint.picture_values)
        .saturating_add(wide_arrays * step_tokens * footprint.widest + logits)
        .saturating_mul(activation_bytes);

    let memory = match free {
        Some(free) => Memory::given(device, free.as_u64().try_into()?),
        None => Memory::measure(device)?,
    };
    let demand = setup.demand(footprint.fixed_bytes().saturating_add(activations));
    let sizes = setup.capacity(memory)?.pool_sizes(options, &setup.pools, demand)?;
    let Setup { footprint, pools, limits, context, .. } = setup;
    Ok(Estimate { device, footprint, pools, sizes, activations, limits, program, context })
}

impl Estimate {
    fn parts(&self) -> Vec<(&'static str, usize, String)> {
        let (PoolSizes { blocks, slots }, pools) = (self.sizes, &self.pools);
        let each = |count, what, bytes: usize| match count {
            0 => String::new(),
            _ => format!("{count} {what} of {}", ByteSize(bytes as u64)),
        };
        let tokens = each(blocks * BLOCK_TOKENS, "tokens", pools.block_bytes / BLOCK_TOKENS);
        let Footprint { weight_bytes, adapter_bytes, draft_bytes, .. } = self.footprint;
        let steps = format!("steps of {} tokens", self.limits.step_tokens);
        let mut parts = vec![("weights", weight_bytes, self.footprint.formats.clone())];
        parts.extend((adapter_bytes > 0).then(|| ("adapters", adapter_bytes, String::new())));
        parts.extend(draft_bytes.map(|it| ("draft model", it, "its KV is in the pool".into())));
        parts.extend([
            ("KV pool", blocks * pools.block_bytes, tokens),
            ("state slots", slots * pools.slot_bytes, each(slots, "slots", pools.slot_bytes)),
            ("activations", self.activations, steps),
            ("MLX's cache", self.limits.cache_limit, "at most".into()),
            ("program", self.program, String::new()),
        ]);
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
