//! The rotation of each token of a step, computed once for all layers. Attention applies it.

mod by_length;
mod cpu;
mod cuda;
mod portable;

use anyhow::{Result, ensure};
pub use by_length::ByLength;
use mlx_rs::Array;
use slabserve_core::MropePosition;

use crate::backend::Kernels;
use crate::{Backend, Batch};

pub trait Rope {
    /// `[tokens, 2, frequencies]` in f32: cosines, then sines.
    fn rotations_at(&self, rope_positions: &[MropePosition]) -> Result<Array>;

    fn rotations(&self, batch: &Batch) -> Result<Array> {
        self.rotations_at(batch.rope_positions())
    }
}

impl Backend {
    /// `frequencies` are in radians per position. Cosines and sines are multiplied by `gain`.
    pub fn rope(&self, frequencies: Vec<f32>, gain: f32) -> Result<Box<dyn Rope>> {
        self.axial_rope(vec![0; frequencies.len()], frequencies, gain)
    }

    /// M-RoPE: each frequency rotates by one of a position's three axes.
    pub fn axial_rope(
        &self,
        axes: Vec<usize>,
        frequencies: Vec<f32>,
        gain: f32,
    ) -> Result<Box<dyn Rope>> {
        ensure!(
            axes.len() == frequencies.len() && axes.iter().all(|&axis| axis < 3),
            "each frequency needs an axis"
        );
        Ok(match &self.kernels {
            Kernels::Cpu(workers) => Box::new(cpu::Angles {
                frequencies: frequencies.into(),
                axes: axes.into(),
                gain,
                workers: workers.clone(),
            }),
            Kernels::Cuda(_) => Box::new(cuda::Angles::new(self, &axes, &frequencies, gain)?),
            Kernels::Portable => Box::new(portable::Angles::new(self, &axes, &frequencies, gain)?),
        })
    }
}
