//! Blocks that are not simply a norm and then a layer.

use anyhow::Result;
use mlx_rs::Array;
use slabserve_kernels::{Norm, Stateful};

use crate::decoder::{ForwardContext, Layer};

/// Computes `norm(layer(x))`.
pub struct PostNormed {
    pub layer: Box<dyn Layer>,
    pub norm: Box<dyn Norm>,
}

impl Layer for PostNormed {
    fn forward(&self, x: &Array, ctx: &mut ForwardContext) -> Result<Array> {
        self.norm.apply(&self.layer.forward(x, ctx)?)
    }

    fn states(&self) -> Vec<&dyn Stateful> {
        self.layer.states()
    }
}

/// The sum of two layers that read the same input.
pub struct ParallelLayers(pub [Box<dyn Layer>; 2]);

impl Layer for ParallelLayers {
    fn forward(&self, x: &Array, ctx: &mut ForwardContext) -> Result<Array> {
        let [first, second] = &self.0;
        Ok(first.forward(x, ctx)?.add(second.forward(x, ctx)?)?)
    }

    fn states(&self) -> Vec<&dyn Stateful> {
        self.0.iter().flat_map(|layer| layer.states()).collect()
    }
}

/// The identity, for a branch that has no norm before its layer.
pub struct NoNorm;

impl Norm for NoNorm {
    fn apply(&self, x: &Array) -> Result<Array> {
        Ok(x.clone())
    }

    fn add_and_apply(&self, x: &Array, delta: &Array) -> Result<[Array; 2]> {
        let sum = x.add(delta)?;
        Ok([sum.clone(), sum])
    }
}
