//! The rotation of each token of a step, computed once for all layers. Attention applies it.

mod cpu;
mod portable;

use anyhow::Result;
use mlx_rs::Array;

use crate::backend::Kernels;
use crate::{Backend, Batch};

pub trait Rope {
    /// `[tokens, 2, frequencies]` in f32: cosines, then sines.
    fn rotations(&self, batch: &Batch) -> Result<Array>;
}

impl Backend {
    /// `frequencies` are in radians a position. Cosines and sines are multiplied by `gain`.
    pub fn rope(&self, frequencies: Vec<f32>, gain: f32) -> Result<Box<dyn Rope>> {
        Ok(match &self.kernels {
            Kernels::Cpu(workers) => Box::new(cpu::Angles {
                frequencies: frequencies.into(),
                gain,
                workers: workers.clone(),
            }),
            _ => Box::new(portable::Angles::new(self, &frequencies, gain)?),
        })
    }
}
