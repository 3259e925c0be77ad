//! A dry run loads no weight: it checks every shape and measures the matrices.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use mlx_rs::Array;
use slabserve_kernels::{Experts, HeadMatrices, Matrix, Norm, Tensor};

use super::Weights;

#[derive(Default)]
pub struct WeightStats {
    /// The bytes of the weights, by the name of their format.
    pub bytes: BTreeMap<String, usize>,
    /// Each number of outputs that some matrix has for one token.
    pub widths: BTreeSet<usize>,
}

impl Weights<'_> {
    /// In a dry run, adds `tensors` to the statistics and returns true.
    pub(super) fn count_if_dry_run<'t>(
        &self,
        tensors: impl IntoIterator<Item = &'t Tensor>,
        width: usize,
    ) -> bool {
        let Some(mut stats) = self.dry_run.map(RefCell::borrow_mut) else { return false };
        for tensor in tensors {
            let format = tensor.scheme().map_or(format!("{:?}", tensor.float), |it| it.to_string());
            let total = stats.bytes.entry(format).or_default();
            *total = total.saturating_add(self.backend.matrix_bytes(tensor));
        }
        stats.widths.insert(width);
        true
    }
}

/// Stands in for every operation in a dry run, whose model is never run.
pub(super) struct Unloaded;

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
