//! Whether a model fits the device, and how large the pools can be beside it.

mod division;
mod estimate;
pub mod pools;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
pub use division::{MemoryDivision, MemoryNeeds, MemoryShare};
pub use estimate::Estimate;
use slabserve_core::{BLOCK_TOKENS, CacheLayout, ModelInfo, PoolSizes};

use crate::speculation::DraftModelConfig;
use crate::{EngineConfig, KvPoolSize};

/// Kernels count tokens in 32 bits.
const MAX_POOL_TOKENS: usize = 1 << 30;
const MAX_BLOCKS: usize = MAX_POOL_TOKENS / BLOCK_TOKENS;

/// A sequence gets one slot to run in and three for snapshots.
const SLOTS_PER_SEQUENCE: usize = 4;

/// The tokens of the largest usual image.
const LARGEST_IMAGE: usize = 16_384;

/// A device's memory before the model is loaded, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct DeviceMemory {
    /// The figure that messages give as the device's size.
    pub total: usize,
    /// What other programs leave of that.
    pub available: usize,
}

pub struct MemoryPlan {
    pub config: EngineConfig,
    pub model: ModelInfo,
    /// The model's pools. Each block counts the bytes of its twin in the draft model's pools too.
    pub cache: CacheLayout,
    /// The draft model's weights and slots.
    draft_bytes: Option<usize>,
    usable: usize,
}

impl MemoryPlan {
    pub fn new(
        config: EngineConfig,
        model: ModelInfo,
        draft: Option<&DraftModelConfig>,
        device: DeviceMemory,
    ) -> Result<Self> {
        let mut cache = model.cache.clone();
        cache.block_bytes += draft.map_or(0, |draft| draft.block_bytes);
        let usable = percent(device.available, config.memory.usable_percent);
        let draft_bytes = draft.map(|draft| draft.fixed_bytes);
        let plan = Self { config, model, cache, draft_bytes, usable };
        ensure!(
            plan.fixed_bytes() < usable,
            "the model is too large for the {}: its weights take {}, and {} of the {} there can be \
             used. Try --quantize q8 or q4, a quantised checkpoint or a smaller model",
            plan.config.memory.device,
            size(plan.fixed_bytes()),
            size(usable),
            size(device.total),
        );
        Ok(plan)
    }

    /// The bytes that do not depend on the pools or the batch.
    pub fn fixed_bytes(&self) -> usize {
        let footprint = &self.model.footprint;
        let extras = footprint.adapter_bytes + self.draft_bytes.unwrap_or(0);
        footprint.weight_bytes.saturating_add(extras)
    }

    /// What the weights and the largest step take, as far as that is known without running it.
    pub fn estimated_peak(&self) -> usize {
        self.fixed_bytes().saturating_add(self.step_bytes())
    }

    /// How many slots the warm-up can safely use.
    pub fn scratch_slots(&self) -> usize {
        ((self.usable - self.fixed_bytes()) / 4 / self.cache.slot_bytes.max(1)).max(1)
    }

    /// Sizes the pools for a model whose weights and steps take `peak` bytes.
    pub fn pool_sizes(&self, peak: usize) -> Result<PoolSizes> {
        let (config, cache) = (&self.config, &self.cache);
        let taken = peak.saturating_add(self.vision_bytes()).max(self.fixed_bytes());
        let taken = taken.saturating_add(config.memory.mlx_cache_bytes);
        let room = self.usable.saturating_sub(taken);
        let most = config.memory.max_pool_bytes.saturating_add(self.asked_bytes()?);
        let budget = percent(room, config.memory.pool_percent).min(most);
        let sizes = self.sizes_within(budget.min(config.cache.max_pool_bytes.unwrap_or(budget)))?;
        ensure!(
            sizes.blocks > 0 || cache.block_bytes == 0,
            "no memory is left for the KV pool: weights, activations and MLX's cache take {} of {}; \
             lower --batch-size, --mlx-cache-limit or --state-slots",
            size(taken),
            size(self.usable),
        );
        if cache.bytes(sizes) > room {
            let (wanted, room) = (size(cache.bytes(sizes)), size(room));
            let problem = format!(
                "the pools take {wanted}, but only {room} is left after the weights and activations"
            );
            ensure!(
                config.memory.overcommit,
                "{problem}: lower --kv-tokens, --kv-memory or --state-slots"
            );
            tracing::warn!("{problem}; the process may be killed when they fill");
        }
        Ok(sizes)
    }

    /// The sizes that were asked for come first, and the defaults share what those leave.
    pub fn sizes_within(&self, budget: usize) -> Result<PoolSizes> {
        let (config, cache) = (&self.config, &self.cache);
        let (asked_blocks, asked_slots) = (self.asked_blocks()?, self.asked_slots());
        let mut sizes =
            PoolSizes { blocks: asked_blocks.unwrap_or(0), slots: asked_slots.unwrap_or(0) };
        let left = |sizes| budget.saturating_sub(cache.bytes(sizes));
        if asked_slots.is_none() {
            let bytes = if asked_blocks.is_none() { budget / 2 } else { left(sizes) };
            let useful = SLOTS_PER_SEQUENCE * config.max_num_seqs;
            sizes.slots = (bytes / cache.slot_bytes).clamp(1, useful);
        }
        if asked_blocks.is_none() {
            let longest = pools::blocks_for(cache, self.context(), self.largest_step());
            let useful = config.max_num_seqs.saturating_mul(longest);
            sizes.blocks = (left(sizes) / cache.block_bytes).min(useful).min(MAX_BLOCKS);
        }
        Ok(sizes)
    }

    /// The token budget of a step, lowered if pools of these sizes need that.
    pub fn max_batch_tokens(&self, sizes: PoolSizes) -> usize {
        let fitting =
            pools::fitting_batch_tokens(&self.cache, sizes, self.largest_step(), self.context());
        fitting.saturating_sub(self.max_overrun_tokens()).max(1)
    }

    /// How far a step may pass its budget to finish an image or a text that cannot be cut.
    pub fn max_overrun_tokens(&self) -> usize {
        if self.cache.is_stateless() {
            return self.context() - 1;
        }
        let vision = self.model.vision.filter(|vision| vision.is_bidirectional);
        vision.and_then(|vision| vision.tile_tokens).map_or(0, |tokens| tokens - 1)
    }

    /// The most tokens that any step has.
    pub fn largest_step(&self) -> usize {
        self.config.max_batch_tokens.saturating_add(self.max_overrun_tokens())
    }

    fn context(&self) -> usize {
        self.config.context(&self.model)
    }

    /// An estimate of the activations of the largest step, without the vision encoder's.
    fn step_bytes(&self) -> usize {
        let Self { config, model, .. } = self;
        let row = if model.generates() { model.vocab_size } else { model.pooled_size };
        let results = config.max_num_seqs.min(config.max_batch_tokens) * row;
        let widest = self.largest_step() * model.footprint.widest_layer;
        let values = config.memory.live_activations * widest + results;
        values.saturating_mul(self.activation_bytes())
    }

    fn activation_bytes(&self) -> usize {
        let is_f32 = self.config.memory.f32_activations;
        if is_f32 { size_of::<f32>() } else { self.model.footprint.float_bytes }
    }

    /// The encoder cache, and one large image on its way through the vision encoder.
    fn vision_bytes(&self) -> usize {
        let Some(vision) = self.model.vision else { return 0 };
        let tokens = vision.tile_tokens.unwrap_or(self.context().min(LARGEST_IMAGE));
        let image = tokens * (vision.working_values + vision.result_values);
        let cached = self.config.vision.cache_tokens.saturating_mul(vision.result_values);
        cached.saturating_add(image).saturating_mul(self.activation_bytes())
    }

    /// The bytes of the pools whose size was given.
    fn asked_bytes(&self) -> Result<usize> {
        let (blocks, slots) = (self.asked_blocks()?.unwrap_or(0), self.asked_slots().unwrap_or(0));
        Ok(self.cache.bytes(PoolSizes { blocks, slots }))
    }

    fn asked_slots(&self) -> Option<usize> {
        if self.cache.is_recurrent() { self.config.cache.state_slots } else { Some(0) }
    }

    fn asked_blocks(&self) -> Result<Option<usize>> {
        let block_bytes = self.cache.block_bytes;
        let blocks = match self.config.cache.kv_pool {
            _ if block_bytes == 0 => return Ok(Some(0)),
            Some(KvPoolSize::Tokens(tokens)) => tokens.div_ceil(BLOCK_TOKENS),
            Some(KvPoolSize::Bytes(bytes)) => bytes / block_bytes,
            None => return Ok(None),
        };
        ensure!(blocks > 0, "--kv-memory must hold one block, which takes {}", size(block_bytes));
        ensure!(blocks <= MAX_BLOCKS, "the KV pool can hold at most {MAX_POOL_TOKENS} tokens");
        Ok(Some(blocks))
    }
}

fn percent(bytes: usize, percent: usize) -> usize {
    (bytes as u128 * percent as u128 / 100) as usize
}

fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}
