//! Resolves the flags and a device's defaults into the engine's and the executor's settings.

use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use slabserve_engine::{
    CacheConfig, DeviceMemory, DeviceProfile, EngineBuilder, EngineConfig, KvPoolSize,
    MemoryPolicy, SpeculationConfig, VisionConfig,
};
use slabserve_executor::{ExecutorConfig, ExecutorLoader, LoadFormat, Quantize, VisionBatching};
use slabserve_kernels::{Device, KvFormat, KvSettings};

use super::args::{self, EngineArgs, Kernels, KvCacheType, SpecType};
use super::total_host_memory;

/// The defaults on this machine.
pub fn own_profile(args: &EngineArgs) -> Result<DeviceProfile> {
    let device = args.hardware.device();
    if device.is_metal() {
        return Ok(DeviceProfile::mac(total_host_memory()?.as_u64().try_into()?));
    }
    Ok(profile(device, args.is_tuned()))
}

/// The defaults on a CPU or an NVIDIA card.
pub fn profile(device: Device, is_tuned: bool) -> DeviceProfile {
    match device {
        Device::Cpu if cfg!(any(target_os = "macos", feature = "cuda")) => {
            DeviceProfile::CPU_IN_GPU_BUILD
        }
        Device::Cpu => DeviceProfile::CPU,
        Device::Gpu if is_tuned => DeviceProfile::CUDA,
        Device::Gpu => DeviceProfile::PORTABLE_GPU,
    }
}

impl EngineArgs {
    pub(super) fn is_tuned(&self) -> bool {
        self.kernels == Kernels::Tuned
    }

    pub(super) fn resolve(
        &self,
        profile: &DeviceProfile,
    ) -> Result<(EngineConfig, ExecutorConfig)> {
        let engine = self.engine_config(profile)?;
        let executor = ExecutorConfig {
            device: self.hardware.device(),
            tuned: self.is_tuned(),
            threads: self.hardware.threads(),
            load_format: if self.random_weights { LoadFormat::Random } else { LoadFormat::Stored },
            quantize: self.quantize.map(|target| match target {
                args::Quantize::Q8 => Quantize::Q8,
                args::Quantize::Q4 => Quantize::Q4,
                args::Quantize::Fp8 => Quantize::Fp8,
            }),
            adapters: self.adapters.configs(),
            kv: self.kv(),
            max_sequence_tokens: engine.max_sequence_tokens,
            max_draft_tokens: engine.max_draft_tokens(),
            vision: !self.no_vision,
            vision_batching: VisionBatching {
                max_patches: profile.vision_batch_patches,
                max_work: engine.vision.budget,
            },
            mlx_cache_bytes: engine.memory.mlx_cache_bytes,
        };
        Ok((engine, executor))
    }

    /// Plans the engine for an opened model, with the defaults that suit its kind.
    pub(super) fn builder(
        &self,
        mut config: EngineConfig,
        profile: &DeviceProfile,
        model: &ExecutorLoader,
        draft: Option<&ExecutorLoader>,
        memory: DeviceMemory,
    ) -> Result<EngineBuilder> {
        if model.info().cache.is_stateless() {
            config.max_batch_tokens = self.batch_size.unwrap_or(profile.max_encoder_tokens);
        }
        EngineBuilder::new(config, model.info().clone(), draft.map(ExecutorLoader::info), memory)
    }

    fn engine_config(&self, profile: &DeviceProfile) -> Result<EngineConfig> {
        let bytes =
            |size: Option<ByteSize>| size.map(|it| usize::try_from(it.as_u64())).transpose();
        let kv_tokens = self.kv_tokens.map(|tokens| KvPoolSize::Tokens(tokens.get()));
        let ngram = self.drafts.spec_type == SpecType::Ngram && self.drafts.draft_max > 0;
        let speculates = ngram || self.drafts.draft_model.is_some();
        Ok(EngineConfig {
            max_num_seqs: self.parallel.unwrap_or(profile.max_num_seqs),
            max_batch_tokens: self.batch_size.unwrap_or(profile.max_batch_tokens),
            max_background_tokens: profile.max_background_tokens,
            max_sequence_tokens: Some(self.ctx_size).filter(|&tokens| tokens > 0),
            overlap: profile.overlap,
            pad_batches: profile.pad_batches,
            max_queue: self.max_queue,
            queue_timeout: Duration::from_secs(self.queue_seconds.get()),
            cache: CacheConfig {
                kv_pool: kv_tokens.or(bytes(self.kv_memory)?.map(KvPoolSize::Bytes)),
                state_slots: self.state_slots,
                prefix_caching: !self.no_prefix_cache,
                max_pool_bytes: None,
            },
            vision: VisionConfig {
                budget: (self.encoder_budget.unwrap_or(profile.vision_gflop) * 1e9).ceil() as u64,
                cache_tokens: if self.no_prefix_cache { 0 } else { self.encoder_cache_tokens },
            },
            speculation: SpeculationConfig {
                ngram,
                max_draft_tokens: if speculates { self.drafts.draft_max } else { 0 },
                step_cost: profile.step_cost,
            },
            memory: MemoryPolicy {
                mlx_cache_bytes: bytes(self.mlx_cache_limit)?
                    .unwrap_or(profile.memory.mlx_cache_bytes),
                usable_percent: (self.gpu_memory_utilization)
                    .map_or(profile.memory.usable_percent, |share| {
                        (share * 100.0).round() as usize
                    }),
                ..profile.memory
            },
        })
    }

    fn kv(&self) -> KvSettings {
        let format = match self.kv_cache_type.iter().min().unwrap_or(&KvCacheType::Auto) {
            KvCacheType::Auto => KvFormat::Float,
            KvCacheType::Q8 => KvFormat::Q8,
            KvCacheType::Fp8 => KvFormat::Fp8,
            KvCacheType::Q4 => KvFormat::Q4,
        };
        KvSettings { format, bound: self.max_kv_size }
    }
}
