//! A weight that has not been read yet, so that each kernel can take it in its own layout.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::Result;
use mlx_rs::Dtype;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::cpu::{Stored, with_stored};
use crate::quantized::Quantized;

#[derive(Clone, Debug)]
pub struct Tensor {
    pub shape: Vec<usize>,
    pub float: Float,
    pub origin: Origin,
}

#[derive(Clone, Debug)]
pub enum Origin {
    /// Row-major, from this byte on.
    Memory { bytes: Arc<Vec<u8>>, offset: usize },
    /// Row-major and little-endian, from this byte on.
    File { file: Arc<File>, offset: u64 },
    /// Uniform within `spread` of `mean`.
    Random { seed: u64, mean: f32, spread: f32 },
    /// The rows of `whole` from `first` on.
    Quantized { whole: Arc<Quantized>, first: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    F32,
    Bf16,
    F16,
}

impl Tensor {
    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// Some rows of a matrix. Any dimensions before the last count as one.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let width = self.width();
        assert!(rows.end * width <= self.element_count(), "rows {rows:?} of {:?}", self.shape);
        let mut origin = self.origin.clone();
        match &mut origin {
            Origin::Memory { offset, .. } => *offset += rows.start * width * self.float.bytes(),
            Origin::File { offset, .. } => {
                *offset += (rows.start * width * self.float.bytes()) as u64
            }
            Origin::Random { seed, .. } => *seed = seed.wrapping_add(rows.start as u64),
            Origin::Quantized { first, .. } => *first += rows.start,
        }
        Self { shape: vec![rows.len(), width], float: self.float, origin }
    }

    pub fn to_f32(&self) -> Result<Vec<f32>> {
        self.read(0..self.element_count())
    }

    /// Reads a run of elements as `W`. The file is not mapped, as that would count as
    /// resident memory.
    pub(crate) fn read<W: Stored>(&self, elements: Range<usize>) -> Result<Vec<W>> {
        if W::FLOAT != self.float && self.scheme().is_none() {
            return with_stored!(self.float, |Own| {
                let own = self.read::<Own>(elements)?;
                Ok(own.into_iter().map(|value| W::narrow(Stored::widen(value))).collect())
            });
        }
        match self.origin {
            Origin::Memory { ref bytes, offset } => {
                let start = offset + elements.start * size_of::<W>();
                let bytes =
                    bytes[start..][..elements.len() * size_of::<W>()].chunks(size_of::<W>());
                Ok(bytes.map(bytemuck::pod_read_unaligned).collect())
            }
            Origin::File { ref file, offset } => {
                let mut values = vec![W::zeroed(); elements.len()];
                let at = offset + (elements.start * size_of::<W>()) as u64;
                file.read_exact_at(bytemuck::cast_slice_mut(&mut values), at)?;
                Ok(values)
            }
            Origin::Random { seed, mean, spread } => {
                // A generator for each row makes the values independent of how they are read.
                let width = self.width();
                let rows = (elements.start / width..).flat_map(|row| {
                    let mut rng = SmallRng::seed_from_u64(seed ^ ((row as u64) << 32));
                    (0..width).map(move |_| mean + spread * (2.0 * rng.random::<f32>() - 1.0))
                });
                Ok(rows.skip(elements.start % width).take(elements.len()).map(W::narrow).collect())
            }
            Origin::Quantized { ref whole, .. } => {
                let width = self.width();
                let rows = elements.start / width..elements.end.div_ceil(width);
                let values = self.dequantize(rows, whole.format.scheme)?;
                let values = &values[elements.start % width..][..elements.len()];
                Ok(values.iter().copied().map(W::narrow).collect())
            }
        }
    }
}

impl Tensor {
    /// Transposes each matrix of a stack. Unless it is FP8 in blocks, the result is held in memory
    /// as floats.
    pub fn transposed(&self) -> Result<Self> {
        let [count, rows, columns] = self.shape[..] else {
            anyhow::bail!("this is no stack of matrices")
        };
        if let Some(packed) = self.transposed_codes([count, rows, columns]) {
            return Ok(packed);
        }
        let mut bytes = Vec::with_capacity(self.element_count() * self.float.bytes());
        for start in (0..count).map(|matrix| matrix * rows * columns) {
            with_stored!(self.float, |W| {
                let values = self.read::<W>(start..start + rows * columns)?;
                for column in 0..columns {
                    let line = Vec::from_iter(values[column..].iter().step_by(columns).copied());
                    bytes.extend_from_slice(bytemuck::cast_slice(&line));
                }
            });
        }
        let origin = Origin::Memory { bytes: Arc::new(bytes), offset: 0 };
        Ok(Self { shape: vec![count, columns, rows], float: self.float, origin })
    }
}

impl Float {
    pub const ALL: [Self; 3] = [Self::Bf16, Self::F16, Self::F32];

    pub fn bytes(self) -> usize {
        with_stored!(self, |W| size_of::<W>())
    }

    /// The nearest value of this type.
    pub fn round(self, value: f32) -> f32 {
        with_stored!(self, |W| W::narrow(value).widen())
    }

    pub fn dtype(self) -> Dtype {
        match self {
            Self::F32 => Dtype::Float32,
            Self::Bf16 => Dtype::Bfloat16,
            Self::F16 => Dtype::Float16,
        }
    }
}

/// A shape as MLX wants it.
pub(crate) fn dims<const N: usize>(shape: [usize; N]) -> [i32; N] {
    shape.map(|size| i32::try_from(size).expect("no dimension passes 2^31"))
}
