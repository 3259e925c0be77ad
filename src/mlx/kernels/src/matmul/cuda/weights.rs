//! A matrix in the device's own memory, as the kernels read it.

use anyhow::Result;
use mlx_rs::{Array, ops};

use crate::matmul::{Packed, stack};
use crate::{Backend, Scheme, Tensor};

#[derive(Clone)]
pub struct Weights {
    pub scheme: Option<Scheme>,
    pub inputs: usize,
    /// `[rows, inputs]` of floats, or `[rows, words]` of u32.
    pub codes: Array,
    /// For each group its scale and then its bias, or mxfp4's exponent. Unused for floats.
    pub factors: Array,
}

impl Weights {
    pub fn load(backend: &Backend, parts: &[Tensor]) -> Result<Self> {
        let Some(scheme) = parts[0].scheme() else {
            return Ok(Self::plain(stack(backend, parts)?));
        };
        let Packed { codes, scales, biases, .. } = Packed::load(backend, parts)?;
        // Without this, MLX would reuse the managed memory that loading has freed.
        backend.release_cache()?;
        let factors = ops::stack(&Vec::from_iter([scales].into_iter().chain(biases)), 2)?;
        let (codes, factors) = (on_device(codes)?, on_device(factors)?);
        backend.release_cache()?;
        Ok(Self { scheme: Some(scheme), inputs: parts[0].shape[1], codes, factors })
    }

    pub fn plain(floats: Array) -> Self {
        Self {
            scheme: None,
            inputs: floats.dim(1) as usize,
            factors: floats.clone(),
            codes: floats,
        }
    }

    pub fn rows(&self) -> usize {
        self.codes.dim(0) as usize
    }

    pub fn bits(&self) -> usize {
        self.scheme.map_or(16, Scheme::bits)
    }

    pub fn constants(&self) -> Vec<String> {
        vec![
            format!("BITS = {}", self.bits()),
            format!("GROUP = {}", self.scheme.map_or(32, |it| it.group(self.inputs))),
            format!("IS_FP4 = {}", self.scheme == Some(Scheme::Mxfp4)),
        ]
    }
}

/// Copies an array that the host made out of managed memory, by splitting and rejoining it.
fn on_device(array: Array) -> Result<Array> {
    let copy = ops::concatenate(&array.split_at_indices(&[1], 0)?, 0)?;
    copy.eval()?;
    Ok(copy)
}
