//! Loads linear layers: it splits, fuses and quantises their weights, and attaches LoRA updates.

use anyhow::Result;
use slabserve_kernels::{LowRank, Matrix, Tensor};

use super::Weights;
use super::dry_run::Unloaded;
use crate::layers::Linear;
use crate::quantization::Role;

#[derive(Clone)]
pub struct Projection {
    pub weight: Tensor,
    pub bias: Option<Vec<f32>>,
    /// Adapters find the projection by this. It is `None` if no adapter may update it.
    pub lora_target: Option<LoraTarget>,
}

/// Says that a projection is the outputs of `module` from `first` on. `whole` is the module's
/// weight.
#[derive(Clone)]
pub struct LoraTarget {
    pub module: String,
    pub whole: Tensor,
    pub first: usize,
}

impl Projection {
    /// Returns a projection that has `count` of the outputs, from `first` on.
    pub fn outputs(&self, first: usize, count: usize) -> Self {
        let bias = self.bias.as_ref().map(|bias| bias[first..][..count].to_vec());
        let lora_target =
            self.lora_target.clone().map(|it| LoraTarget { first: it.first + first, ..it });
        Self { weight: self.weight.rows(first..first + count), bias, lora_target }
    }
}

impl Weights<'_> {
    /// Finds the weight of the linear layer at `name`, and its bias if `biased`.
    pub fn projection(
        &self,
        name: &str,
        [outputs, inputs]: [usize; 2],
        biased: bool,
    ) -> Result<Projection> {
        let bias = biased.then(|| self.at(name).values("bias", &[outputs])).transpose()?;
        Ok(Projection { bias, ..self.module(name, [outputs, inputs], Role::Projection)? })
    }

    /// Finds the weight of an embedding, a head or a linear layer, with no bias.
    pub fn module(&self, name: &str, shape: [usize; 2], role: Role) -> Result<Projection> {
        let weight = self.at(name).tensor("weight", &shape)?;
        let module = format!("{}{name}", self.prefix);
        let lora_target = LoraTarget { module, whole: weight.clone(), first: 0 };
        let weight = self.quantization.of_module(&lora_target.module, role, weight);
        Ok(Projection { weight, bias: None, lora_target: Some(lora_target) })
    }

    pub fn linear(&self, name: &str, shape: [usize; 2], biased: bool) -> Result<Linear> {
        self.fuse(&[self.projection(name, shape, biased)?])
    }

    /// Loads this module as a linear layer that is never quantised as it loads.
    pub fn plain_matrix(&self, shape: [usize; 2], biased: bool) -> Result<Box<dyn Matrix>> {
        let bias = biased.then(|| self.values("bias", &shape[..1])).transpose()?;
        self.matrix(&[Projection {
            weight: self.tensor("weight", &shape)?,
            bias,
            lora_target: None,
        }])
    }

    /// Loads a matrix whose rows are only looked up, so that no activation is as wide as it is long.
    pub fn table(&self, table: Projection) -> Result<Box<dyn Matrix>> {
        if self.count_if_dry_run([&table.weight], table.weight.shape[1]) {
            return Ok(Box::new(Unloaded));
        }
        self.matrix(&[table])
    }

    /// Fuses projections of one input into one matrix multiplication. All have a bias, or none has.
    pub fn fuse(&self, parts: &[Projection]) -> Result<Linear> {
        Ok(Linear { matrix: self.matrix(parts)?, updates: self.updates(parts)? })
    }

    /// Loads the LoRA updates to the fused `parts`, if any adapter has one.
    pub fn updates(&self, parts: &[Projection]) -> Result<Option<LowRank>> {
        let updates = self.adapters.iter().map(|adapter| adapter.updates(parts));
        let updates = updates.collect::<Result<Vec<_>>>()?;
        if self.dry_run.is_some() || updates.iter().all(Vec::is_empty) {
            return Ok(None);
        }
        let outputs = parts.iter().map(|part| part.weight.shape[0]).sum();
        self.backend.low_rank([outputs, parts[0].weight.shape[1]], &updates).map(Some)
    }

    /// Fuses `parts` into one matrix, without LoRA updates.
    pub fn matrix(&self, parts: &[Projection]) -> Result<Box<dyn Matrix>> {
        let weights: Vec<_> = parts.iter().map(|part| part.weight.clone()).collect();
        if self.count_if_dry_run(&weights, weights.iter().map(|weight| weight.shape[0]).sum()) {
            return Ok(Box::new(Unloaded));
        }
        let biases: Option<Vec<_>> = parts.iter().map(|part| part.bias.clone()).collect();
        (self.between_matrices)();
        self.backend.matrix(&weights, biases.map(|biases| biases.concat()))
    }
}
