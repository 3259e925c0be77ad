use anyhow::Result;
use mlx_rs::Array;

use super::portable::Batched;
use super::{HeadMatrices, HeadWeights};
use crate::Backend;
use crate::matmul::cuda::{Matmul, Stacking, Tiles, Weights};
use crate::tensor::dims;

pub struct Stacked {
    matmul: Matmul,
    heads: usize,
}

impl Stacked {
    pub fn load(backend: &Backend, weights: &HeadWeights) -> Result<Self> {
        let (Batched(all), [heads, outputs, inputs]) =
            (Batched::load(backend, weights)?, weights.shape());
        let rows = all.swap_axes(1, 2)?.contiguous()?.reshape(&dims([heads * outputs, inputs]))?;
        let weights = Weights::floats(backend, rows, heads)?;
        Ok(Self { matmul: Matmul::new(backend, weights, None, Stacking::Heads(heads))?, heads })
    }
}

impl HeadMatrices for Stacked {
    fn apply(&self, x: &Array) -> Result<Array> {
        let (tokens, heads) = (x.dim(0) as usize, self.heads);
        let size = self.matmul.tile_for(tokens);
        let count = heads * tokens.div_ceil(size);
        let (rows, is_new) = (tokens * heads, false.into());
        let tiles = Tiles { table: None, is_sorted: false, count, size, rows, is_new };
        let y = self.matmul.multiply(&x.reshape(&[-1, x.dim(2)])?, Some(&tiles), None)?;
        Ok(y.reshape(&[x.dim(0), -1])?)
    }
}
