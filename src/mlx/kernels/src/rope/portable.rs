use anyhow::Result;
use mlx_rs::{Array, Dtype, ops};

use super::Rope;
use crate::{Backend, Batch};

pub struct Angles {
    backend: Backend,
    frequencies: Array,
    gain: Array,
}

impl Angles {
    pub fn new(backend: &Backend, frequencies: &[f32], gain: f32) -> Result<Self> {
        Ok(Self {
            backend: backend.clone(),
            gain: backend.vector(&vec![gain; frequencies.len()], Dtype::Float32)?,
            frequencies: backend.vector(frequencies, Dtype::Float32)?,
        })
    }
}

impl Rope for Angles {
    fn rotations(&self, batch: &Batch) -> Result<Array> {
        let positions = self.backend.upload(batch.positions())?.reshape(&[-1, 1, 1])?;
        let angles = positions.multiply(&self.frequencies)?;
        Ok(ops::concatenate(&[angles.cos()?, angles.sin()?], 1)?.multiply(&self.gain)?)
    }
}
