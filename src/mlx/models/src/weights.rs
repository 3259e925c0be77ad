//! Turns names in a checkpoint into operations on the backend.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::Result;
use slabserve_kernels::{Backend, Float, Matrix, Norm, Origin, Tensor};

use crate::checkpoint::Checkpoint;

pub enum Source {
    Stored(Checkpoint),
    Random(Float),
}

/// The tensors under one dotted path.
pub struct Weights<'a> {
    pub backend: &'a Backend,
    source: &'a Source,
    prefix: String,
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
    pub fn new(source: &'a Source, backend: &'a Backend) -> Self {
        Self { backend, source, prefix: String::new() }
    }

    pub fn at(&self, name: impl std::fmt::Display) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..*self }
    }

    /// One matrix for all the named projections of the same input, each given with its outputs.
    pub fn linear(
        &self,
        parts: &[(&str, usize)],
        inputs: usize,
        biased: bool,
    ) -> Result<Box<dyn Matrix>> {
        let (mut matrices, mut bias) = (vec![], vec![]);
        for &(name, outputs) in parts {
            matrices.push(self.at(name).tensor("weight", &[outputs, inputs], 0.0)?);
            if biased {
                bias.extend(self.at(name).tensor("bias", &[outputs], 0.0)?.to_f32()?);
            }
        }
        self.backend.matrix(&matrices, biased.then_some(bias))
    }

    pub fn rms_norm(&self, name: &str, size: usize, eps: f32) -> Result<Box<dyn Norm>> {
        self.backend.rms_norm(self.norm_weight(name, size)?, eps)
    }

    pub fn norm_weight(&self, name: &str, size: usize) -> Result<Vec<f32>> {
        self.at(name).tensor("weight", &[size], 1.0)?.to_f32()
    }

    /// `mean` is that of a random stand-in.
    fn tensor(&self, name: &str, shape: &[usize], mean: f32) -> Result<Tensor> {
        let name = format!("{}{name}", self.prefix);
        match *self.source {
            Source::Stored(ref checkpoint) => checkpoint.tensor(&name, shape),
            Source::Random(float) => {
                let mut hasher = DefaultHasher::new();
                name.hash(&mut hasher);
                // Small enough that activations keep their size from layer to layer.
                let spread = (shape[shape.len() - 1] as f32).sqrt().recip();
                let origin = Origin::Random { seed: hasher.finish(), mean, spread };
                Ok(Tensor { shape: shape.to_vec(), float, origin })
            }
        }
    }
}
