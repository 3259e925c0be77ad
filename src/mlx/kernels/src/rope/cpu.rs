use std::sync::Arc;

use anyhow::Result;
use mlx_rs::{Array, Dtype};
use slabserve_core::MropePosition;

use super::Rope;
use crate::cpu::{Workers, node};
use crate::tensor::dims;

#[derive(Clone)]
pub struct Angles {
    pub frequencies: Arc<[f32]>,
    pub axes: Arc<[usize]>,
    pub gain: f32,
    pub workers: Arc<Workers>,
}

impl Rope for Angles {
    fn rotations_at(&self, rope_positions: &[MropePosition]) -> Result<Array> {
        let Self { frequencies, axes, gain, workers } = self.clone();
        let (rope_positions, count) = (rope_positions.to_vec(), frequencies.len());
        let shape = dims([rope_positions.len(), 2, count]);
        let [rotations] = node([], [(&shape, Dtype::Float32)], move |[], [rotations]| {
            workers.fill_rows(rotations.write(), 2 * count, |token, rotation: &mut [f32]| {
                for (index, frequency) in frequencies.iter().enumerate() {
                    let (sin, cos) =
                        (rope_positions[token][axes[index]] as f32 * frequency).sin_cos();
                    (rotation[index], rotation[count + index]) = (cos * gain, sin * gain);
                }
            });
        })?;
        Ok(rotations)
    }
}
