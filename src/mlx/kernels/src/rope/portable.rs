use anyhow::Result;
use mlx_rs::{Array, Dtype, ops};
use slabserve_core::MropePosition;

use super::Rope;
use crate::Backend;

pub struct Angles {
    backend: Backend,
    /// For each axis in use: its own frequencies, and zeros in place of the others.
    frequencies: Vec<Array>,
    /// All the frequencies, for text, whose position is the same on every axis.
    together: Array,
    gain: Array,
}

impl Angles {
    pub fn new(backend: &Backend, axes: &[usize], frequencies: &[f32], gain: f32) -> Result<Self> {
        let of_axis = |axis| {
            let own =
                axes.iter().zip(frequencies).map(|(&its, &it)| if its == axis { it } else { 0.0 });
            backend.vector(&Vec::from_iter(own), Dtype::Float32)
        };
        let last_axis = axes.iter().copied().max().unwrap_or(0);
        Ok(Self {
            backend: backend.clone(),
            frequencies: (0..=last_axis).map(of_axis).collect::<Result<_>>()?,
            together: backend.vector(frequencies, Dtype::Float32)?,
            gain: backend.vector(&vec![gain; frequencies.len()], Dtype::Float32)?,
        })
    }
}

impl Rope for Angles {
    fn rotations_at(&self, rope_positions: &[MropePosition]) -> Result<Array> {
        let is_text =
            rope_positions.iter().all(|rope_position| *rope_position == [rope_position[0]; 3]);
        let frequencies =
            if is_text { std::slice::from_ref(&self.together) } else { &self.frequencies };
        let along = |axis: usize| -> Result<Array> {
            let positions =
                Vec::from_iter(rope_positions.iter().map(|rope_position| rope_position[axis]));
            Ok(self
                .backend
                .upload(&positions)?
                .reshape(&[-1, 1, 1])?
                .multiply(&frequencies[axis])?)
        };
        let mut angles = along(0)?;
        for axis in 1..frequencies.len() {
            angles = angles.add(along(axis)?)?;
        }
        Ok(ops::concatenate(&[angles.cos()?, angles.sin()?], 1)?.multiply(&self.gain)?)
    }
}
