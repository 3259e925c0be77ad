//! Opens a model on a device: first a dry run that describes the model, then its weights.

use std::path::{Path, PathBuf};

use anyhow::Result;
use slabserve_core::{CacheLayout, Executor, Footprint, ModelInfo, VisionInfo};
use slabserve_kernels::{Backend, BackendConfig, Device, KvSettings, TransferMemory};
use slabserve_models::{ModelLoader, ModelSummary, Pooler, Quantize};

use crate::VisionBatching;
use crate::executor::MlxExecutor;
use crate::shared_backend::{ReleaseOnDrop, SharedBackend};

#[derive(Clone, Debug)]
pub struct ExecutorConfig {
    pub device: Device,
    /// Prefers the tuned kernels, where the device has them.
    pub tuned: bool,
    pub threads: usize,
    pub load_format: LoadFormat,
    /// Quantises plain weights as they load.
    pub quantize: Option<Quantize>,
    /// In the order of their ids.
    pub adapters: Vec<AdapterConfig>,
    pub kv: KvSettings,
    /// The longest sequence that will be run. `None` is the model's own limit.
    pub max_sequence_tokens: Option<usize>,
    /// The longest draft that a row will have.
    pub max_draft_tokens: usize,
    /// Loads the vision encoder, if the model has one.
    pub vision: bool,
    pub vision_batching: VisionBatching,
    /// The most freed memory that MLX keeps for reuse. It holds for the whole process.
    pub mlx_cache_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum LoadFormat {
    Stored,
    Random,
    /// For an estimate, which needs only `config.json` but is more exact with the files' headers.
    StoredOrRandom,
}

#[derive(Clone, Debug)]
pub struct AdapterConfig {
    pub name: String,
    pub dir: PathBuf,
    /// Multiplies the adapter's effect.
    pub scale: f32,
}

/// A model whose config and tensors are known to be sound, with no weight read yet.
pub struct ExecutorLoader {
    config: ExecutorConfig,
    model: ModelLoader,
    backend: Backend,
    shared: SharedBackend,
    info: ModelInfo,
    transfers: Option<TransferMemory>,
}

impl ExecutorLoader {
    /// Models that are opened on one thread share its workers or its stream.
    pub fn open(dir: &Path, config: ExecutorConfig) -> Result<Self> {
        let ExecutorConfig { device, tuned, threads, .. } = config;
        let model = open_model(dir, &config)?;
        let float = model.float_on(device);
        let shared = SharedBackend::open(BackendConfig { device, tuned, threads, float })?;
        let backend = shared.backend().clone().with_float(float);
        let backend = backend.with_kv(config.kv).with_draft_room(config.max_draft_tokens);
        let summary = model.dry_run(&backend)?;
        summary.model.check_context(config.max_sequence_tokens.unwrap_or(summary.model.context))?;
        let info = model_info(summary, model.float().bytes());
        Ok(Self { config, model, backend, shared, info, transfers: None })
    }

    /// Opens a draft model for this one.
    pub fn open_draft(&self, dir: &Path) -> Result<Self> {
        let config = ExecutorConfig {
            quantize: None,
            adapters: Vec::new(),
            max_sequence_tokens: None,
            max_draft_tokens: 0,
            vision: false,
            ..self.config.clone()
        };
        Self::open(dir, config)
    }

    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// Names the device and the version of the kernels.
    pub fn backend_name(&self) -> String {
        self.backend.to_string()
    }

    /// Describes all that decides the bits in the pools, besides the program and the files.
    pub fn fingerprint(&self) -> Result<String> {
        let ExecutorConfig { load_format, quantize, adapters, vision, .. } = &self.config;
        let scales = Vec::from_iter(adapters.iter().map(|adapter| adapter.scale));
        Ok(format!(
            "{} {load_format:?} {quantize:?} {scales:?} {vision}",
            self.backend.fingerprint()?
        ))
    }

    /// Lets the executor move blocks and slots to and from this memory.
    pub fn set_transfer_memory(&mut self, memory: TransferMemory) {
        self.transfers = Some(memory);
    }

    /// How many kernels have failed their check in a warm-up, since the last call.
    pub fn take_kernel_fallbacks(&self) -> usize {
        self.backend.take_kernel_fallbacks()
    }

    /// Reads the weights, and calls `between_matrices` as it goes. The executor has no pools until its
    /// cache is allocated.
    pub fn load(&self, between_matrices: &dyn Fn()) -> Result<Box<dyn Executor>> {
        let Self { config, model, backend, shared, info, transfers } = self;
        let release = ReleaseOnDrop(shared.clone());
        slabserve_kernels::synchronize()?;
        let others_bytes = mlx_rs::memory::active_memory()?;
        mlx_rs::memory::set_cache_limit(config.mlx_cache_bytes)?;
        let model = model.load(backend, between_matrices)?;
        if let Some(context) = config.max_sequence_tokens.filter(|&tokens| tokens > info.context) {
            tracing::warn!("--ctx-size is {context}, but the model was made for {}", info.context);
        }
        Ok(Box::new(
            MlxExecutor::new(
                backend.clone(),
                model,
                info.clone(),
                config.vision_batching,
                others_bytes,
                release,
            )?
            .with_transfers(transfers.as_ref())?,
        ))
    }
}

/// Fails if the model could not be run, which its config or its GGUF header is enough to tell.
pub fn check_model(dir: &Path) -> Result<()> {
    let model = open_stored_or_random(dir)?.without_vision();
    Backend::for_dry_run(model.float())?.map_or(Ok(()), |it| model.dry_run(&it).map(drop))
}

fn open_stored_or_random(dir: &Path) -> Result<ModelLoader> {
    ModelLoader::open(dir).or_else(|_| ModelLoader::with_random_weights(dir))
}

fn open_model(dir: &Path, config: &ExecutorConfig) -> Result<ModelLoader> {
    let model = match config.load_format {
        LoadFormat::Stored => ModelLoader::open(dir),
        LoadFormat::Random => ModelLoader::with_random_weights(dir),
        LoadFormat::StoredOrRandom => open_stored_or_random(dir),
    }?;
    let model = if config.vision { model } else { model.without_vision() };
    let add =
        |model: ModelLoader, it: &AdapterConfig| model.with_adapter(&it.name, &it.dir, it.scale);
    config.adapters.iter().try_fold(model.quantized(config.quantize)?, add)
}

fn model_info(summary: ModelSummary, float_bytes: usize) -> ModelInfo {
    let ModelSummary { model, weight_bytes, adapter_bytes, formats, widest } = summary;
    let mut cache = CacheLayout::default();
    model.states().into_iter().for_each(|state| cache.add(state.kind(), state.unit_bytes()));
    ModelInfo {
        tasks: model.tasks(),
        pooled_size: model.pooler.as_ref().map_or(0, Pooler::size),
        vocab_size: model.vocabulary_size(),
        context: model.context,
        short_context: model.short_context,
        cache,
        adapters: model.adapters,
        vision: model.tower.as_ref().map(|tower| VisionInfo {
            geometry: tower.geometry,
            tile_tokens: tower.tile_tokens,
            is_bidirectional: tower.is_bidirectional,
            working_values: tower.working_values(),
            result_values: tower.result_values(),
        }),
        footprint: Footprint {
            weight_bytes,
            adapter_bytes,
            formats,
            float_bytes,
            widest_layer: widest,
        },
    }
}
