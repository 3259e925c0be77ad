//! A load that reads no weight: it checks every shape, and measures the matrices.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use mlx_rs::Array;
use slabserve_kernels::{Experts, HeadMatrices, Matrix, Norm, Tensor};

use super::Weights;

#[derive(Default)]
pub struct WeightStats {
    /// The bytes in each format, by its name.
    pub bytes: BTreeMap<String, usize>,
    /// How many outputs the matrices have for one token.
    pub widths: BTreeSet<usize>,
}

impl Weights<'_> {
    /// Counts `tensors` if this is a rehearsal.
    pub(super) fn count_if_dry_run<'t>(
        &self,
        tensors: impl IntoIterator<Item = &'t Tensor>,
        width: usize,
    ) -> bool {
        let Some(mut stats) = self.dry_run.map(RefCell::borrow_mut) else { return false };
        for tensor in tensors {
            let (count, float) = (tensor.element_count(), self.source.float());
            let (format, bytes) = match tensor.scheme() {
                Some(scheme) => (scheme.to_string(), scheme.bytes(count, float)),
                None => (format!("{float:?}"), count.saturating_mul(float.bytes())),
            };
            let total = stats.bytes.entry(format).or_default();
            *total = total.saturating_add(bytes);
        }
        stats.widths.insert(width);
        true
    }
}

/// What a rehearsal makes. Its model is dropped without being run.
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
