//! Turns names in a checkpoint into operations on the backend.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Result, bail};
use mlx_rs::Array;
use slabserve_kernels::{
    Activation, Backend, Expert, Experts, Float, HeadMatrices, HeadWeights, LowRank, Matrix, Norm,
    Origin, Routing, Tensor,
};

use crate::adapter::Adapter;
use crate::checkpoint::Checkpoint;
use crate::layers::Linear;
use crate::quantization::Quantization;

pub enum Source {
    Stored(Checkpoint),
    Random(Float),
}

/// The tensors under one dotted path.
#[derive(Clone)]
pub struct Weights<'a> {
    pub backend: &'a Backend,
    /// Added to the weight of each norm. Some families store that less one.
    pub norm_offset: f32,
    source: &'a Source,
    quantization: &'a Quantization,
    adapters: &'a [Adapter],
    prefix: String,
    /// In a rehearsal nothing is read, and this measures the matrices.
    rehearsal: Option<&'a RefCell<Tally>>,
}

#[derive(Default)]
pub struct Tally {
    /// The bytes in each format, by its name.
    pub bytes: BTreeMap<String, usize>,
    /// How many outputs the matrices have for one token.
    pub widths: BTreeSet<usize>,
}

impl Source {
    pub fn float(&self) -> Float {
        match self {
            Self::Stored(checkpoint) => checkpoint.float(),
            Self::Random(float) => *float,
        }
    }
}

impl<'a> Weights<'a> {
    pub fn new(
        source: &'a Source,
        quantization: &'a Quantization,
        adapters: &'a [Adapter],
        backend: &'a Backend,
        rehearsal: Option<&'a RefCell<Tally>>,
    ) -> Self {
        Self {
            backend,
            norm_offset: 0.0,
            source,
            quantization,
            adapters,
            prefix: String::new(),
            rehearsal,
        }
    }

    pub fn at(&self, name: impl std::fmt::Display) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..*self }
    }

    pub fn adapter_count(&self) -> usize {
        self.adapters.len()
    }

    pub fn without_norm_offset(&self) -> Self {
        Self { norm_offset: 0.0, ..self.clone() }
    }

    /// For telling apart the layouts that a checkpoint may have. Random weights have no tensor.
    pub fn shape_of(&self, name: &str) -> Option<&'a [usize]> {
        let Source::Stored(checkpoint) = self.source else { return None };
        checkpoint.shape_of(&format!("{}{name}", self.prefix))
    }

    pub fn has(&self, name: &str) -> bool {
        self.shape_of(name).is_some()
    }

    /// Whether any tensor is under `path`. If a layout hung on one tensor, a checkpoint that lacks
    /// just that one would be said to lack a tensor of another layout.
    pub fn has_under(&self, path: &str) -> bool {
        let Source::Stored(checkpoint) = self.source else { return false };
        checkpoint.has_prefix(&self.at(path).prefix)
    }

    /// The first of `paths` that has `part` under it. Random weights have everything.
    pub fn first_under<const N: usize>(
        &self,
        paths: [&'static str; N],
        part: &str,
    ) -> Option<&'static str> {
        let is_random = matches!(self.source, Source::Random(_));
        paths.into_iter().find(|path| is_random || self.at(path).has_under(part))
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let name = format!("{}{name}", self.prefix);
        match *self.source {
            Source::Stored(ref checkpoint) => checkpoint.tensor(&name, shape),
            Source::Random(float) => {
                let mut hasher = DefaultHasher::new();
                name.hash(&mut hasher);
                // Small enough that activations keep their size from layer to layer.
                let spread = (shape[shape.len() - 1] as f32).sqrt().recip();
                let origin = Origin::Random { seed: hasher.finish(), mean: 0.0, spread };
                Ok(Tensor { shape: shape.to_vec(), float, origin })
            }
        }
    }

    /// A stack of matrices of this shape, each of which is stored with its inputs first.
    pub fn transposed(&self, name: &str, [count, outputs, inputs]: [usize; 3]) -> Result<Tensor> {
        let stored = self.tensor(name, &[count, inputs, outputs])?;
        if self.rehearsal.is_some() {
            Ok(Tensor { shape: vec![count, outputs, inputs], ..stored })
        } else {
            stored.transposed()
        }
    }

    /// A small tensor, flat.
    pub fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.tensor(name, shape)?;
        if self.rehearsal.is_some() {
            Ok(vec![0.0; tensor.element_count()])
        } else {
            tensor.to_f32()
        }
    }

    /// The weight and perhaps the bias of the linear layer at `name`.
    pub fn projection(
        &self,
        name: &str,
        [outputs, inputs]: [usize; 2],
        biased: bool,
    ) -> Result<Projection> {
        let bias = biased.then(|| self.at(name).values("bias", &[outputs])).transpose()?;
        let weight = self.at(name).tensor("weight", &[outputs, inputs])?;
        let module = format!("{}{name}", self.prefix);
        let place = Place { module, whole: weight.clone(), first: 0 };
        let weight = self.quantization.of_projection(&place.module, weight);
        Ok(Projection { weight, bias, place: Some(place) })
    }

    pub fn linear(&self, name: &str, shape: [usize; 2], biased: bool) -> Result<Linear> {
        self.fuse(&[self.projection(name, shape, biased)?])
    }

    /// One product for several projections of the same input. All have a bias, or none has.
    pub fn fuse(&self, parts: &[Projection]) -> Result<Linear> {
        Ok(Linear { matrix: self.matrix(parts)?, updates: self.updates(parts)? })
    }

    /// What the adapters add to that product, if anything.
    pub fn updates(&self, parts: &[Projection]) -> Result<Option<LowRank>> {
        let updates = self.adapters.iter().map(|adapter| adapter.updates(parts));
        let updates = updates.collect::<Result<Vec<_>>>()?;
        if self.rehearsal.is_some() || updates.iter().all(Vec::is_empty) {
            return Ok(None);
        }
        let outputs = parts.iter().map(|part| part.weight.shape[0]).sum();
        self.backend.low_rank([outputs, parts[0].weight.shape[1]], &updates).map(Some)
    }

    /// The same product, which no adapter reaches.
    pub fn matrix(&self, parts: &[Projection]) -> Result<Box<dyn Matrix>> {
        let weights: Vec<_> = parts.iter().map(|part| part.weight.clone()).collect();
        if self.rehearses(&weights, weights.iter().map(|weight| weight.shape[0]).sum()) {
            return Ok(Box::new(Unloaded));
        }
        let biases: Option<Vec<_>> = parts.iter().map(|part| part.bias.clone()).collect();
        self.backend.matrix(&weights, biases.map(|biases| biases.concat()))
    }

    pub fn experts(
        &self,
        experts: &[Expert],
        routing: Routing,
        activation: Activation,
    ) -> Result<Box<dyn Experts>> {
        let quantize = |expert: &Expert| {
            let [gate, up, down] = [&expert.gate, &expert.up, &expert.down]
                .map(|weight| self.quantization.of_expert(weight.clone()));
            Expert { gate, up, down, ..expert.clone() }
        };
        let experts = &Vec::from_iter(experts.iter().map(quantize));
        let tensors = experts.iter().flat_map(|expert| [&expert.gate, &expert.up, &expert.down]);
        let chosen = experts.iter().take(routing.chosen);
        if self.rehearses(tensors, chosen.map(|it| it.gate.shape[0] + it.up.shape[0]).sum()) {
            return Ok(Box::new(Unloaded));
        }
        self.backend.experts(experts, routing, activation)
    }

    pub fn head_matrices(&self, weights: &HeadWeights) -> Result<Box<dyn HeadMatrices>> {
        let [heads, outputs, inputs] = weights.shape();
        // They are kept as floats, however they are stored.
        let origin = Origin::Random { seed: 0, mean: 0.0, spread: 0.0 };
        let floats =
            Tensor { shape: vec![heads * outputs, inputs], float: self.source.float(), origin };
        if self.rehearses([&floats], heads * outputs) {
            return Ok(Box::new(Unloaded));
        }
        self.backend.head_matrices(weights)
    }

    pub fn rms_norm(&self, name: &str, size: usize, eps: f32) -> Result<Box<dyn Norm>> {
        let weight = self.norm_weight(name, size)?;
        if self.rehearsal.is_some() {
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
        let weight = self.norm_weight(name, size)?;
        let bias = biased.then(|| self.at(name).values("bias", &[size])).transpose()?;
        if self.rehearsal.is_some() {
            Ok(Box::new(Unloaded))
        } else {
            self.backend.layer_norm(weight, bias, eps)
        }
    }

    pub fn norm_weight(&self, name: &str, size: usize) -> Result<Vec<f32>> {
        let mut weight = self.at(name).values("weight", &[size])?;
        let offset = if let Source::Random(_) = self.source { 1.0 } else { self.norm_offset };
        if self.rehearsal.is_none() {
            weight.iter_mut().for_each(|element| *element += offset);
        }
        Ok(weight)
    }

    /// Counts `tensors` if this is a rehearsal.
    fn rehearses<'t>(&self, tensors: impl IntoIterator<Item = &'t Tensor>, width: usize) -> bool {
        let Some(mut tally) = self.rehearsal.map(RefCell::borrow_mut) else { return false };
        for tensor in tensors {
            let (count, float) = (tensor.element_count(), self.source.float());
            let (format, bytes) = match tensor.scheme() {
                Some(scheme) => (scheme.to_string(), scheme.bytes(count, float)),
                None => (format!("{float:?}"), count.saturating_mul(float.bytes())),
            };
            let total = tally.bytes.entry(format).or_default();
            *total = total.saturating_add(bytes);
        }
        tally.widths.insert(width);
        true
    }
}

#[derive(Clone)]
pub struct Projection {
    pub weight: Tensor,
    pub bias: Option<Vec<f32>>,
    /// By which adapters find it.
    pub place: Option<Place>,
}

/// The outputs of `module`, whose weight is `whole`, from `first` on.
#[derive(Clone)]
pub struct Place {
    pub module: String,
    pub whole: Tensor,
    pub first: usize,
}

impl Projection {
    /// `count` of its outputs, from `first` on.
    pub fn outputs(&self, first: usize, count: usize) -> Self {
        let bias = self.bias.as_ref().map(|bias| bias[first..][..count].to_vec());
        let place = self.place.clone().map(|it| Place { first: it.first + first, ..it });
        Self { weight: self.weight.rows(first..first + count), bias, place }
    }
}

/// What a rehearsal makes. Its model is dropped without being run.
struct Unloaded;

fn unloaded<T>() -> Result<T> {
    bail!("the weights were not loaded")
}

impl Matrix for Unloaded {
    fn apply(&self, _: &Array) -> Result<Array> {
        unloaded()
    }

    fn rows(&self, _: &Array) -> Result<Array> {
        unloaded()
    }
}

impl HeadMatrices for Unloaded {
    fn apply(&self, _: &Array) -> Result<Array> {
        unloaded()
    }
}

impl Norm for Unloaded {
    fn apply(&self, _: &Array) -> Result<Array> {
        unloaded()
    }

    fn add_and_apply(&self, _: &Array, _: &Array) -> Result<[Array; 2]> {
        unloaded()
    }
}

impl Experts for Unloaded {
    fn apply(&self, _: &Array, _: &Array) -> Result<Array> {
        unloaded()
    }
}
