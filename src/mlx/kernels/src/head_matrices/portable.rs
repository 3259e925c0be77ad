use anyhow::Result;
use mlx_rs::{Array, ops};

use super::{HeadMatrices, HeadWeights};
use crate::Backend;
use crate::tensor::dims;

/// `[heads, inputs, outputs]`.
pub struct Batched(pub Array);

impl Batched {
    pub fn load(backend: &Backend, weights: &HeadWeights) -> Result<Self> {
        let mut heads = Vec::new();
        for tensor in &weights.tensors {
            let shape = dims([1, tensor.shape[0], tensor.shape[1]]);
            let head =
                Array::from_slice(&tensor.to_f32()?, &shape).as_dtype(backend.float().dtype())?;
            heads.push(if weights.transposed { head } else { head.swap_axes(1, 2)? });
        }
        let all = ops::concatenate(&heads, 0)?;
        all.eval()?;
        drop(heads);
        backend.release_cache()?;
        Ok(Self(all))
    }
}

impl HeadMatrices for Batched {
    fn apply(&self, x: &Array) -> Result<Array> {
        Ok(x.swap_axes(0, 1)?.matmul(&self.0)?.swap_axes(0, 1)?.reshape(&[x.dim(0), -1])?)
    }
}
