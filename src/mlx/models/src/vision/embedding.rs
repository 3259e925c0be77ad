//! Embeds patches by a convolution whose stride is its size, and adds learned positions if the
//! model has them.

use anyhow::Result;
use mlx_rs::{Array, Dtype};
use slabserve_kernels::{Backend, Matrix, Tensor};

use super::{Image, PatchGeometry};
use crate::weights::{Projection, Weights};

pub struct PatchEmbedding {
    backend: Backend,
    geometry: PatchGeometry,
    kernel: Box<dyn Matrix>,
    /// Whether the kernel has its channels first, as in PyTorch. MLX has them last.
    is_planar: bool,
    /// A square table of learned positions and its side. The table is stretched over the image.
    positions: Option<(Box<dyn Matrix>, usize)>,
}

impl PatchEmbedding {
    /// `extent` is the kernel's size in each direction.
    pub fn load(
        conv: &Weights,
        geometry: PatchGeometry,
        hidden: usize,
        extent: &[usize],
        biased: bool,
    ) -> Result<Self> {
        let (planar, packed) =
            ([&[hidden, 3], extent].concat(), [&[hidden], extent, &[3]].concat());
        let is_planar =
            conv.shape_of("weight").is_some_and(|shape| shape != packed || shape == planar);
        let stored = conv.tensor("weight", if is_planar { &planar } else { &packed })?;
        let weight = Tensor { shape: vec![hidden, stored.element_count() / hidden], ..stored };
        let bias = biased.then(|| conv.values("bias", &[hidden])).transpose()?;
        let kernel = conv.matrix(&[Projection { weight, bias, lora_target: None }])?;
        Ok(Self { backend: conv.backend.clone(), geometry, kernel, is_planar, positions: None })
    }

    pub fn with_positions(
        self,
        weights: &Weights,
        name: &str,
        side: usize,
        hidden: usize,
    ) -> Result<Self> {
        Ok(Self {
            positions: Some((weights.linear(name, [side * side, hidden], false)?.matrix, side)),
            ..self
        })
    }

    /// Returns `[patches, hidden]` for the patches at these rows and columns.
    pub fn apply(&self, image: &Image, patches: &[[usize; 2]]) -> Result<Array> {
        let PatchGeometry { patch, frames, merge } = self.geometry;
        let (bytes, pixels) = (self.cut(image, patches), frames * patch * patch);
        let mut x = self.kernel.apply(&self.backend.pixels(
            &bytes,
            pixels,
            image.colours,
            self.is_planar,
        )?)?;
        let Some((table, side)) = &self.positions else { return Ok(x) };

        let (dtype, extent) = (x.dtype(), self.geometry.grid(image).map(|tokens| tokens * merge));
        for corner in [[0, 0], [0, 1], [1, 0], [1, 1]] {
            let entry = |patch: &[usize; 2]| {
                let [(row, down), (column, across)] =
                    [0, 1].map(|axis| neighbour(patch[axis], extent[axis], *side, corner[axis]));
                ((row * side + column) as u32, (down * across).to_bits())
            };
            let (ids, shares): (Vec<_>, Vec<_>) = patches.iter().map(entry).unzip();
            if shares.iter().any(|&share| share != 0) {
                let shares =
                    self.backend.upload(&shares)?.view_dtype(Dtype::Float32)?.expand_dims(1)?;
                x = x.add(table.rows(&self.backend.upload(&ids)?)?.multiply(shares)?)?;
            }
        }
        Ok(x.as_dtype(dtype)?)
    }

    /// Copies out the pixels of these patches, as `[patches, frames, rows, columns, 3]`.
    fn cut(&self, image: &Image, patches: &[[usize; 2]]) -> Vec<u8> {
        let PatchGeometry { patch, frames, .. } = self.geometry;
        let mut bytes = Vec::with_capacity(patches.len() * frames * patch * patch * 3);
        for [row, column] in patches {
            for frame in (0..frames).map(|at| &image.frames[at.min(image.frames.len() - 1)]) {
                for y in row * patch..(row + 1) * patch {
                    bytes.extend_from_slice(
                        &frame[(y * image.width + column * patch) * 3..][..patch * 3],
                    );
                }
            }
        }
        bytes
    }
}

/// Interpolates linearly with the ends aligned. Returns the entry before (`which` is 0) or after
/// (1), and its share.
fn neighbour(index: usize, extent: usize, entries: usize, which: usize) -> (usize, f32) {
    let position = (index * (entries - 1)) as f32 / (extent - 1).max(1) as f32;
    let share = if which == 0 { 1.0 - position.fract() } else { position.fract() };
    ((position as usize + which).min(entries - 1), share)
}
