use anyhow::{Result, ensure};
use mlx_rs::Array;

use super::Gate;
use crate::Float;
use crate::cuda::{Kernel, Source};
use crate::tensor::dims;

const THREADS: usize = 256;

pub struct SwiGlu {
    kernel: Kernel<1, 1>,
    width: usize,
    blocks_a_token: usize,
}

impl SwiGlu {
    pub fn new(float: Float, width: usize) -> Result<Self> {
        let (code, constants) = (include_str!("cuda.cu"), &[format!("WIDTH = {width}")]);
        let kernel = Kernel::new(Source {
            name: "swiglu",
            code,
            float,
            threads: THREADS,
            constants,
            ..Source::default()
        })?;
        Ok(Self { kernel, width, blocks_a_token: (width * float.bytes()).div_ceil(16 * THREADS) })
    }
}

impl Gate for SwiGlu {
    fn apply(&self, gate_and_up: &Array) -> Result<Array> {
        ensure!(
            gate_and_up.shape()[1..] == dims([2 * self.width]),
            "cannot gate {:?}",
            gate_and_up.shape()
        );
        let tokens = gate_and_up.dim(0) as usize;
        let output = (&dims([tokens, self.width])[..], gate_and_up.dtype());
        self.kernel
            .launch([tokens, self.blocks_a_token], [gate_and_up], [output])
            .map(|[gated]| gated)
    }
}
