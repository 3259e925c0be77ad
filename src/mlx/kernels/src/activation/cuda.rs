use anyhow::{Result, ensure};
use mlx_rs::Array;

use super::{Activation, ActivationFn, ActivationOp};
use crate::Float;
use crate::cuda::{Kernel, Source};
use crate::tensor::dims;

const THREADS: usize = 256;

pub struct Fused {
    kernel: Kernel<1, 1>,
    activation: Activation,
    width: usize,
    blocks_a_token: usize,
}

impl Fused {
    pub fn new(float: Float, activation: Activation, width: usize) -> Result<Self> {
        let (form, function, steepness, limit) = match activation {
            Activation::Plain(function) => (0, function, 0.0, 0.0),
            Activation::Capped(cap) => (4, ActivationFn::Silu, 0.0, cap),
            Activation::Gated(function) => (1, function, 0.0, 0.0),
            Activation::Clamped { steepness, limit, interleaved } => {
                (2 + u8::from(interleaved), ActivationFn::Silu, steepness, limit)
            }
        };
        let kernel = Kernel::new(Source {
            name: "activation",
            code: include_str!("cuda.cu"),
            float,
            threads: THREADS,
            constants: &[
                format!("WIDTH = {width}"),
                format!("FORM = {form}"),
                format!("FUNCTION = {}", function as u8),
                format!("STEEPNESS = {steepness:e}"),
                format!("LIMIT = {limit:e}"),
            ],
            ..Source::default()
        })?;
        let blocks_a_token = (width * float.bytes()).div_ceil(16 * THREADS);
        Ok(Self { kernel, activation, width, blocks_a_token })
    }
}

impl ActivationOp for Fused {
    fn kind(&self) -> Activation {
        self.activation
    }

    fn apply(&self, x: &Array) -> Result<Array> {
        let inputs = self.activation.inputs(self.width);
        ensure!(x.shape()[1..] == dims([inputs]), "cannot activate {:?}", x.shape());
        let tokens = x.dim(0) as usize;
        let output = (&dims([tokens, self.width])[..], x.dtype());
        self.kernel.launch([tokens, self.blocks_a_token], [x], [output]).map(|[y]| y)
    }
}
