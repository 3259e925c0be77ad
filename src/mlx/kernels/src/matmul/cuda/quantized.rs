//! A quantised matrix. For a long prefill it pays to dequantise it and use MLX's matmul.

use std::rc::Rc;

use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::{TensorCoreMatmul, Weights};
use crate::cuda::{Kernel, Scratch, Source};
use crate::tensor::dims;
use crate::{Backend, Matrix};

/// Up to this many tokens, [`TensorCoreMatmul`] is faster than dequantising for MLX's matmul.
const MOST_TOKENS: i32 = 256;

pub struct Quantized {
    weights: Weights,
    bias: Option<Array>,
    product: Option<TensorCoreMatmul>,
    scratch: Rc<Scratch>,
    expand: Kernel<4, 1>,
    gather: Kernel<4, 1>,
    activations: Dtype,
}

impl Quantized {
    pub fn new(
        backend: &Backend,
        weights: Weights,
        bias: Option<Vec<f32>>,
        scratch: Rc<Scratch>,
    ) -> Result<Self> {
        let activations = backend.activations();
        let bias = bias.map(|bias| backend.vector(&bias, activations)).transpose()?;
        let kernel = |gathers: bool| {
            Kernel::new(Source {
                name: "expand",
                code: include_str!("expand.cu"),
                float: backend.float(),
                threads: 128,
                constants: &[weights.constants(), vec![format!("GATHERS = {gathers}")]].concat(),
                resident_blocks: 8,
                ..Source::default()
            })
        };
        let product = TensorCoreMatmul::suits(backend, weights.inputs)?
            .then(|| TensorCoreMatmul::new(backend, weights.clone(), bias.clone(), None))
            .transpose()?;
        let (expand, gather) = (kernel(false)?, kernel(true)?);
        Ok(Self { weights, bias, product, scratch, expand, gather, activations })
    }
}

impl Matrix for Quantized {
    fn apply(&self, x: &Array) -> Result<Array> {
        if let Some(product) = self.product.as_ref().filter(|_| x.dim(0) <= MOST_TOKENS) {
            return product.apply(x);
        }
        let (Weights { codes, factors, inputs, .. }, rows) = (&self.weights, self.weights.rows());
        anyhow::ensure!(x.shape()[1..] == dims([*inputs]), "cannot multiply {:?}", x.shape());
        let y = self.scratch.multiply(x, rows, |scratch, ready| {
            let (arrays, fence) = ([codes, factors, ready, scratch], (&[8][..], self.activations));
            self.expand.launch_with([rows, 1], arrays, [fence], &[*inputs]).map(|[fence]| fence)
        })?;
        Ok(self.bias.iter().try_fold(y, |y, bias| y.add(bias))?)
    }

    fn rows(&self, ids: &Array) -> Result<Array> {
        let Weights { codes, factors, inputs, .. } = &self.weights;
        let output = (&dims([ids.size(), *inputs])[..], self.activations);
        let arrays = [codes, factors, ids, codes];
        self.gather.launch_with([ids.size(), 1], arrays, [output], &[*inputs]).map(|[rows]| rows)
    }
}
