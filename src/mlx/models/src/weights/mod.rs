//! Turns names in a checkpoint into operations on the backend.

mod dry_run;
mod projection;

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Context, Result};
use dry_run::Unloaded;
pub use dry_run::WeightStats;
pub use projection::{LoraTarget, Projection};
use slabserve_kernels::{
    Activation, Backend, Expert, Experts, Float, HeadMatrices, HeadWeights, Norm, Origin, Routing,
    Tensor,
};

use crate::adapter::Adapter;
use crate::checkpoint::Checkpoint;
use crate::gguf::GgufCheckpoint;
use crate::quantization::Quantization;

pub enum WeightSource {
    Stored(Checkpoint),
    Gguf(GgufCheckpoint),
    Random(Float),
}

/// The tensors under one dotted path.
#[derive(Clone)]
pub struct Weights<'a> {
    pub backend: &'a Backend,
    /// This is added to each norm's weight, because some families store the weight minus one.
    pub norm_offset: f32,
    source: &'a WeightSource,
    quantization: &'a Quantization,
    adapters: &'a [Adapter],
    prefix: String,
    /// This is set in a dry run, which measures the matrices and loads none.
    dry_run: Option<&'a RefCell<WeightStats>>,
    between_matrices: &'a dyn Fn(),
}

impl WeightSource {
    pub fn float(&self) -> Float {
        match self {
            Self::Stored(checkpoint) => checkpoint.float(),
            Self::Gguf(checkpoint) => checkpoint.float(),
            Self::Random(float) => *float,
        }
    }

    pub fn is_quantized(&self) -> bool {
        match self {
            Self::Stored(checkpoint) => checkpoint.is_quantized(),
            Self::Gguf(checkpoint) => checkpoint.is_quantized(),
            Self::Random(_) => false,
        }
    }
}

impl<'a> Weights<'a> {
    pub fn new(
        source: &'a WeightSource,
        quantization: &'a Quantization,
        adapters: &'a [Adapter],
        backend: &'a Backend,
        dry_run: Option<&'a RefCell<WeightStats>>,
        between_matrices: &'a dyn Fn(),
    ) -> Self {
        Self {
            backend,
            norm_offset: 0.0,
            source,
            quantization,
            adapters,
            prefix: String::new(),
            dry_run,
            between_matrices,
        }
    }

    pub fn at(&self, name: impl std::fmt::Display) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..*self }
    }

    /// The tensors of another file, such as that of a module of sentence-transformers.
    pub fn of_source<'b>(&self, source: &'b WeightSource) -> Weights<'b>
    where
        'a: 'b,
    {
        Weights { source, prefix: String::new(), ..*self }
    }

    pub fn is_random(&self) -> bool {
        matches!(self.source, WeightSource::Random(_))
    }

    pub fn adapter_count(&self) -> usize {
        self.adapters.len()
    }

    pub fn without_norm_offset(&self) -> Self {
        Self { norm_offset: 0.0, ..self.clone() }
    }

    /// Returns a stored tensor's shape, which tells layouts apart. Random weights have no stored
    /// tensor.
    pub fn shape_of(&self, name: &str) -> Option<&'a [usize]> {
        let name = format!("{}{name}", self.prefix);
        match self.source {
            WeightSource::Stored(checkpoint) => checkpoint.shape_of(&name),
            WeightSource::Gguf(checkpoint) => checkpoint.shape_of(&name),
            WeightSource::Random(_) => None,
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.shape_of(name).is_some()
    }

    /// Whether any tensor is under `path`. Layouts are told apart by modules, not single tensors,
    /// so that the error for a missing tensor names the right one.
    pub fn has_under(&self, path: &str) -> bool {
        match self.source {
            WeightSource::Stored(checkpoint) => checkpoint.has_prefix(&self.at(path).prefix),
            WeightSource::Gguf(checkpoint) => checkpoint.has_prefix(&self.at(path).prefix),
            WeightSource::Random(_) => false,
        }
    }

    /// See [`Checkpoint::find_prefix`]. Only safetensors vary in how they nest their modules.
    pub fn find_prefix(&self, part: &str, sibling: &str) -> Option<&'a str> {
        let WeightSource::Stored(checkpoint) = self.source else { return None };
        checkpoint.find_prefix(part, sibling)
    }

    /// The weights of the module that has `part`, wherever the checkpoint nests it. Random weights
    /// have every module, under the name `default`.
    pub fn find_module(&self, part: &str, sibling: &str, default: &str) -> Option<Self> {
        match self.source {
            WeightSource::Stored(checkpoint) => {
                Some(Self { prefix: checkpoint.find_prefix(part, sibling)?.to_owned(), ..*self })
            }
            WeightSource::Gguf(_) => self.has_under(default).then(|| self.at(default)),
            WeightSource::Random(_) => Some(self.at(default)),
        }
    }

    /// Whether the checkpoint stores the two modules byte for byte alike.
    pub fn are_identical(&self, modules: [&str; 2]) -> Result<bool> {
        let WeightSource::Stored(checkpoint) = self.source else { return Ok(true) };
        for part in ["weight", "scales", "biases", "qweight", "weight_packed"] {
            let [a, b] = modules.map(|module| format!("{}{module}.{part}", self.prefix));
            if !checkpoint.are_identical(&a, &b)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let name = format!("{}{name}", self.prefix);
        match *self.source {
            WeightSource::Stored(ref checkpoint) => checkpoint.tensor(&name, shape),
            WeightSource::Gguf(ref checkpoint) => {
                checkpoint.tensor(&name, shape, self.dry_run.is_some())
            }
            WeightSource::Random(float) => {
                let mut hasher = DefaultHasher::new();
                name.hash(&mut hasher);
                // This spread keeps activations the same size from layer to layer.
                let spread = (shape[shape.len() - 1] as f32).sqrt().recip();
                let origin = Origin::Random { seed: hasher.finish(), mean: 0.0, spread };
                Ok(Tensor { shape: shape.to_vec(), float, origin })
            }
        }
    }

    /// Reads a matrix, or a stack of them, that is stored with its inputs first. `shape` is that of
    /// the result.
    pub fn transposed(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let (stack, &[outputs, inputs]) = shape.split_last_chunk().context("this is no matrix")?;
        let mut tensor = self.tensor(name, &[stack, &[inputs, outputs]].concat())?;
        if self.dry_run.is_none() {
            tensor.shape = vec![stack.iter().product(), inputs, outputs];
            tensor = tensor.transposed()?;
        }
        Ok(Tensor { shape: shape.to_vec(), ..tensor })
    }

    /// Reads a small tensor as a flat list.
    pub fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.tensor(name, shape)?;
        if self.dry_run.is_some() { Ok(vec![0.0; tensor.element_count()]) } else { tensor.to_f32() }
    }

    pub fn experts(
        &self,
        experts: &[Expert],
        routing: Routing,
        activation: Activation,
    ) -> Result<Box<dyn Experts>> {
        let quantize = |weight| self.quantization.of_expert(weight);
        let quantized = |Expert { gate, up, down, biases }| Expert {
            gate: gate.map(quantize),
            up: quantize(up),
            down: quantize(down),
            biases,
        };
        let experts = &Vec::from_iter(experts.iter().cloned().map(quantized));
        let chosen = experts.iter().take(routing.chosen);
        let width = chosen.map(|expert| activation.inputs(expert.up.shape[0])).sum();
        if self.count_if_dry_run(experts.iter().flat_map(Expert::matrices), width) {
            return Ok(Box::new(Unloaded));
        }
        (self.between_matrices)();
        self.backend.experts(experts, routing, activation)
    }

    pub fn head_matrices(&self, weights: &HeadWeights) -> Result<Box<dyn HeadMatrices>> {
        let [heads, outputs, inputs] = weights.shape();
        // Per-head matrices are kept as floats even if they are stored quantised.
        let origin = Origin::Random { seed: 0, mean: 0.0, spread: 0.0 };
        let floats =
            Tensor { shape: vec![heads * outputs, inputs], float: self.source.float(), origin };
        if self.count_if_dry_run([&floats], heads * outputs) {
            return Ok(Box::new(Unloaded));
        }
        self.backend.head_matrices(weights)
    }

    pub fn rms_norm(&self, name: &str, size: usize, eps: f32) -> Result<Box<dyn Norm>> {
        let weight = self.norm_weight(name, size)?;
        if self.dry_run.is_some() {
            Ok(Box::new(Unloaded))
        } else {
            self.backend.rms_norm(weight, eps)
        }
    }

    pub fn layer_norm(
        &self,
        name: &str,
        size: usize,
        eps: f32,
        biased: bool,
    ) -> Result<Box<dyn Norm>> {
        // The first BERT checkpoints have TensorFlow's names.
        let (weight, bias) = match self.at(name).has("gamma") {
            true => (self.at(name).values("gamma", &[size])?, "beta"),
            false => (self.norm_weight(name, size)?, "bias"),
        };
        let bias = biased.then(|| self.at(name).values(bias, &[size])).transpose()?;
        if self.dry_run.is_some() {
            Ok(Box::new(Unloaded))
        } else {
            self.backend.layer_norm(weight, bias, eps)
        }
    }

    pub fn norm_weight(&self, name: &str, size: usize) -> Result<Vec<f32>> {
        let mut weight = self.at(name).values("weight", &[size])?;
        if self.dry_run.is_some() {
            return Ok(weight);
        }
        for element in &mut weight {
            // A random weight is near one, and rounded as a checkpoint would store it. Otherwise
            // the portable norm would need f32, and a benchmark would time kernels that no real
            // model runs.
            if let WeightSource::Random(float) = self.source {
                *element = float.round(*element + (1.0 - self.norm_offset));
            }
            *element += self.norm_offset;
        }
        Ok(weight)
    }
}
