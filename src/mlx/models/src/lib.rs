//! Builds each model family from shared layers, and loads a checkpoint into it. Start with
//! `decoder.rs`, then `families/llama.rs`. Text encoders are in `encoder.rs` and `families/bert.rs`.
//!
//! Weights are immutable and state is an argument. This crate may not know requests, scheduling or
//! sampling, nor which version of a kernel runs.

mod adapter;
mod checkpoint;
mod config;
mod decoder;
mod encoder;
mod families;
mod gguf;
mod layers;
mod model;
mod pooler;
mod quantization;
mod vision;
mod weights;

use std::cell::RefCell;
use std::path::Path;

use anyhow::{Result, ensure};
use decoder::Decoder;
pub use model::Model;
pub use pooler::Pooler;
pub use quantization::Quantize;
use slabserve_files::gguf::is_gguf;
use slabserve_files::sentence_transformers::{Modules, TextSettings};
use slabserve_kernels::{Backend, Device, Float};
use tracing::subscriber::NoSubscriber;
pub use vision::{ImageEncoding, VisionTower};

use crate::adapter::Adapter;
use crate::checkpoint::Checkpoint;
use crate::config::ModelConfig;
use crate::families::Family;
use crate::gguf::GgufCheckpoint;
use crate::quantization::{Declared, Quantization};
use crate::weights::{WeightSource, WeightStats, Weights};

/// A model whose family is known and whose file headers are sound, with no weight read yet.
pub struct ModelLoader {
    config: ModelConfig,
    family: Family,
    modules: Modules,
    /// The longest text, if the model pools and its files have a limit besides the config's.
    max_tokens: Option<usize>,
    source: WeightSource,
    quantization: Quantization,
    adapters: Vec<Adapter>,
    wants_vision: bool,
}

/// The sizes that a dry run finds. `model` has no weights, and cannot be run.
pub struct ModelSummary {
    pub model: Model,
    pub weight_bytes: usize,
    pub adapter_bytes: usize,
    /// Names the formats of the weights, the commonest first.
    pub formats: String,
    /// The most values that any layer outputs for one token.
    pub widest: usize,
}

impl ModelLoader {
    /// Opens a folder, or a GGUF file.
    pub fn open(dir: &Path) -> Result<Self> {
        if is_gguf(dir) {
            let (config, checkpoint) = GgufCheckpoint::open(dir)?;
            let source = WeightSource::Gguf(checkpoint);
            return Ok(Self { source, ..Self::of_config(dir, config)? });
        }
        let loader = Self::of_config(dir, ModelConfig::read(dir)?)?;
        let declared = Declared::read(&loader.config)?;
        let mut checkpoint = Checkpoint::open(dir)?;
        if let Some(Declared { key, hints, .. }) = declared {
            checkpoint.hints = hints;
            ensure!(
                checkpoint.is_quantized(),
                "config.json has `{key}`, but no tensor is quantised"
            );
        }
        let (source, quantization) = (WeightSource::Stored(checkpoint), Quantization::default());
        Ok(Self { source, quantization, ..loader })
    }

    /// Opens a model that has random weights, and so needs no file but `config.json`.
    pub fn with_random_weights(dir: &Path) -> Result<Self> {
        Self::of_config(
            dir,
            if is_gguf(dir) { GgufCheckpoint::open(dir)?.0 } else { ModelConfig::read(dir)? },
        )
    }

    fn of_config(dir: &Path, config: ModelConfig) -> Result<Self> {
        let (family, modules) = (Family::find(&config)?, Modules::read(dir)?);
        let pools = family.pools(&config, &modules)?;
        Ok(Self {
            family,
            modules,
            max_tokens: if pools { TextSettings::read(dir)?.max_tokens } else { None },
            source: WeightSource::Random(config.float()),
            quantization: Declared::read(&config)?.map(|it| it.quantization).unwrap_or_default(),
            config,
            adapters: Vec::new(),
            wants_vision: true,
        })
    }

    /// Leaves out the vision encoder, if there is one.
    pub fn without_vision(mut self) -> Self {
        self.config.0["vision_config"] = serde_json::Value::Null;
        self.wants_vision = false;
        self
    }

    /// Quantises plain matrices as they load, unless the checkpoint is quantised already.
    pub fn quantized(mut self, target: Option<Quantize>) -> Result<Self> {
        let Some(target) = target else { return Ok(self) };
        if self.source.is_quantized() || !self.quantization.is_none() {
            tracing::warn!("the checkpoint is already quantised, so --quantize changes nothing");
        } else {
            self.quantization = Quantization::to(target, self.float())?;
        }
        Ok(self)
    }

    /// Adds the LoRA adapter in `dir`, with the next id. `gain` multiplies the adapter's effect.
    pub fn with_adapter(mut self, name: &str, dir: &Path, gain: f32) -> Result<Self> {
        ensure!(
            !self.family.pools(&self.config, &self.modules)?,
            "a model that embeds or reranks takes no adapter"
        );
        let has_tower = self.config.of_vision_model().is_some();
        self.adapters.push(Adapter::open(name, dir, gain, has_tower)?);
        Ok(self)
    }

    pub fn float(&self) -> Float {
        self.source.float()
    }

    /// Returns the type to open a backend with on `device`. A GPU computes in this type, a CPU in
    /// f32.
    pub fn float_on(&self, device: Device) -> Float {
        // A quantised GGUF file does not say what the model was trained in, so it may need the range.
        let is_unknown = matches!(&self.source, WeightSource::Gguf(it) if it.is_quantized());
        // Encoders are mostly published in f32, in which attention on a GPU is slow and
        // depends on the batch. vLLM halves them too.
        let is_halved = matches!(self.family, Family::Encoder(_)) && device == Device::Gpu;
        let float = if is_halved && self.float() == Float::F32 { Float::F16 } else { self.float() };
        match (float, device) {
            (Float::F16, Device::Gpu) if is_unknown || families::overflows_f16(&self.config) => {
                Float::Bf16
            }
            (float, _) => float,
        }
    }

    /// Builds the model without loading its weights. This finds every fault in the config and every
    /// tensor that is missing or misshapen.
    pub fn dry_run(&self, backend: &Backend) -> Result<ModelSummary> {
        let stats = RefCell::default();
        // The real load will give any warnings.
        let model = tracing::subscriber::with_default(NoSubscriber::new(), || {
            self.build(backend, Some(&stats), &|| ())
        })?;
        let WeightStats { bytes, mut widths } = stats.take();
        widths.remove(&model.vocabulary_size());
        let weight_bytes = bytes.values().copied().fold(0, usize::saturating_add);
        let mut formats: Vec<_> = bytes.keys().map(String::as_str).collect();
        formats.sort_by_key(|&format| std::cmp::Reverse(bytes[format]));
        let formats = formats.join(" and ");
        let adapter_bytes =
            self.adapters.iter().map(Adapter::parameters).sum::<usize>() * self.float().bytes();
        Ok(ModelSummary {
            model,
            weight_bytes,
            adapter_bytes,
            formats,
            widest: widths.pop_last().unwrap_or(0),
        })
    }

    /// `between_matrices` may run other models, which would otherwise wait for the whole load.
    pub fn load(&self, backend: &Backend, between_matrices: &dyn Fn()) -> Result<Model> {
        let model = self.build(backend, None, between_matrices)?;
        if self.wants_vision && model.tower.is_none() {
            self.warn_of_missing_vision();
        }
        Ok(model)
    }

    /// Converters often drop the vision encoder or a part of it, so such a checkpoint still serves
    /// text.
    fn warn_of_missing_vision(&self) {
        let WeightSource::Stored(checkpoint) = &self.source else { return };
        let tensor = checkpoint.names().into_iter().find(|name| vision::is_in_tower(name));
        let cause = match (tensor, self.config.of_vision_model()) {
            (Some(tensor), Some(_)) => {
                format!("the vision encoder that has {tensor} is incomplete or not supported")
            }
            (Some(tensor), None) => {
                format!("the checkpoint has {tensor}, but config.json has no vision_config")
            }
            (None, Some(_)) => "config.json has a vision_config, but no tensor matches it".into(),
            (None, None) => return,
        };
        tracing::warn!("{cause}, so the model takes only text");
    }

    fn build(
        &self,
        backend: &Backend,
        dry_run: Option<&RefCell<WeightStats>>,
        between_matrices: &dyn Fn(),
    ) -> Result<Model> {
        let Self { config, family, modules, source, quantization, adapters, .. } = self;
        let weights =
            Weights::new(source, quantization, adapters, backend, dry_run, between_matrices);
        let mut model = family.load(config, modules, &weights).map_err(|error| match source {
            WeightSource::Gguf(_) => error.context("with the GGUF metadata as config.json"),
            _ => error,
        })?;
        adapters.iter().try_for_each(Adapter::check_all_is_applied)?;
        if let WeightSource::Gguf(checkpoint) = source {
            checkpoint.check_all_is_used()?;
        }
        model.context = model.context.min(self.max_tokens.unwrap_or(usize::MAX));
        Ok(model)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_gpu_runs_encoders_in_16_bits_and_a_family_that_overflows_f16_in_bf16() -> Result<()> {
        let dir = tempfile::tempdir()?;
        for (model_type, dtype, on_gpu) in [
            ("gemma3", "float16", Float::Bf16),
            ("gemma3_text", "float16", Float::Bf16),
            ("gemma2", "float16", Float::Bf16),
            ("glm4", "float16", Float::Bf16),
            ("gemma3", "float32", Float::F32),
            ("llama", "float16", Float::F16),
            ("bert", "float32", Float::F16),
            ("modernbert", "float32", Float::Bf16),
        ] {
            let config = json!({"model_type": model_type, "dtype": dtype});
            std::fs::write(dir.path().join("config.json"), config.to_string())?;
            let loader = ModelLoader::with_random_weights(dir.path())?;
            assert_eq!(loader.float_on(Device::Gpu), on_gpu, "{config}");
            assert_eq!(loader.float_on(Device::Cpu), loader.float(), "{config}");
        }
        Ok(())
    }
}
