//! What serving a model would take, found without reading a weight.

use std::fmt;

use anyhow::Result;
use slabserve_core::{BLOCK_TOKENS, PoolSizes};

use super::{MemoryPlan, pools, size};

pub struct Estimate<'a> {
    plan: &'a MemoryPlan,
    sizes: PoolSizes,
    /// The activations of the largest step, without the vision encoder's.
    step_bytes: usize,
}

impl<'a> Estimate<'a> {
    pub(crate) fn new(plan: &'a MemoryPlan) -> Result<Self> {
        let sizes = plan.pool_sizes(plan.estimated_peak())?;
        Ok(Self { plan, sizes, step_bytes: plan.step_bytes() })
    }

    /// The name, bytes and details of each use of memory.
    fn parts(&self) -> Vec<(&'static str, usize, String)> {
        let MemoryPlan { config, model, cache, draft_bytes, .. } = self.plan;
        let (PoolSizes { blocks, slots }, footprint) = (self.sizes, &model.footprint);
        let each = |count, what, bytes| match count {
            0 => String::new(),
            _ => format!("{count} {what} of {}", size(bytes)),
        };
        let tokens = each(blocks * BLOCK_TOKENS, "tokens", cache.block_bytes / BLOCK_TOKENS);
        let activations = self.step_bytes.saturating_add(self.plan.vision_bytes());
        let tokenizer = config.memory.tokenizer_bytes_per_token * model.vocab_size;
        let adapter_bytes = Some(footprint.adapter_bytes).filter(|&bytes| bytes > 0);

        let mut parts = vec![("weights", footprint.weight_bytes, footprint.formats.clone())];
        parts.extend(adapter_bytes.map(|bytes| ("adapters", bytes, String::new())));
        parts.extend(draft_bytes.map(|it| ("draft model", it, "its KV is in the pool".into())));
        parts.extend([
            ("KV pool", blocks * cache.block_bytes, tokens),
            ("state slots", slots * cache.slot_bytes, each(slots, "slots", cache.slot_bytes)),
            ("activations", activations, format!("steps of {} tokens", self.plan.largest_step())),
            ("MLX's cache", config.memory.mlx_cache_bytes, "at most".into()),
            ("program", config.memory.program_bytes + tokenizer, String::new()),
        ]);
        parts
    }

    fn sequences_of(&self, tokens: usize) -> usize {
        let Self { plan, sizes, .. } = *self;
        let largest_step = plan.max_batch_tokens(sizes) + plan.max_overrun_tokens();
        let fitting = pools::sequences_of(&plan.cache, sizes, tokens, largest_step);
        fitting.min(plan.config.max_num_seqs)
    }
}

impl fmt::Display for Estimate<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (parts, config, context) = (self.parts(), &self.plan.config, self.plan.context());
        let total = parts.iter().map(|&(_, bytes, _)| bytes).fold(0, usize::saturating_add);
        let device = config.memory.device;
        let total = ("total", total, format!("on the {device}, with the pools full"));
        for (name, bytes, detail) in parts.into_iter().chain([total]) {
            let line = format!("{name:<12}{:>10} MiB  {detail}", (bytes + (1 << 19)) >> 20);
            writeln!(f, "{}", line.trim_end())?;
        }
        writeln!(f, "\nsequences at once, with --parallel {}:", config.max_num_seqs)?;
        let lengths = std::iter::successors(Some(512), |&tokens: &usize| tokens.checked_mul(4));
        for tokens in lengths.take_while(|&tokens| tokens < context).chain([context]) {
            writeln!(f, "{:>6} of {tokens} tokens", self.sequences_of(tokens))?;
        }
        Ok(())
    }
}
