//! Quantised weights, before any kernel has taken them.
//!
//! A row is cut into groups. Each weight is a code of a few bits, and each group has the factors
//! that turn its codes into values. Every source of codes is read into [`Rows`], so no kernel knows
//! a file format.

mod ggml;
pub(crate) mod numbers;
mod random;
mod rounding;
mod rows;
mod scheme;
mod tables;

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
pub use ggml::GgmlType;
pub(crate) use rows::Rows;
pub(crate) use scheme::SUPER_BLOCK;
pub use scheme::{Factors, Format, Scheme};
pub use tables::{Grid, Integers, Number, Offsets, Packing, Tables};

use crate::{Float, Origin, Tensor};

#[derive(Debug)]
pub struct Quantized {
    pub format: Format,
    pub codes: Codes,
    /// The input that each column of codes multiplies, if they are not in order. GPTQ's act-order
    /// groups inputs that are not neighbours, so the columns are sorted by group.
    pub order: Option<Arc<[u32]>>,
}

#[derive(Debug)]
pub enum Codes {
    /// Codes and factors in separate tensors, as safetensors files have them.
    Tables(Box<Tables>),
    /// Blocks that hold both, as GGUF files have them.
    Ggml(GgmlType, Bytes),
    /// These rows of a matrix in the same format.
    Reordered(Tensor, Vec<usize>),
    /// Quantised from this matrix as it is read.
    Rounded(Tensor),
    /// Random codes, for values within about `spread` of zero.
    Random { seed: u64, spread: f32 },
}

/// The contents of a file, from `offset` on.
#[derive(Clone, Debug)]
pub struct Bytes {
    pub file: Arc<File>,
    pub offset: u64,
}

impl Tensor {
    /// Makes a quantised tensor. `float` is the type that it has wherever it is expanded.
    pub fn from_codes(shape: &[usize], float: Float, whole: Quantized) -> Result<Self> {
        let (scheme, step) = (whole.format.scheme, whole.format.width_step());
        let origin = Origin::Quantized { whole: Arc::new(whole), first: 0 };
        let tensor = Self { shape: shape.to_vec(), float, origin };
        let width = tensor.width();
        ensure!(
            width > 0 && width.is_multiple_of(step),
            "its rows have {width} weights, and these {scheme} weights need a multiple of {step}"
        );
        Ok(tensor)
    }

    fn whole(&self) -> Option<&Quantized> {
        let Origin::Quantized { whole, .. } = &self.origin else { return None };
        Some(whole)
    }

    pub fn format(&self) -> Option<Format> {
        self.whole().map(|whole| whole.format)
    }

    pub fn scheme(&self) -> Option<Scheme> {
        self.format().map(|format| format.scheme)
    }

    /// See [`Quantized::order`].
    pub(crate) fn order(&self) -> Option<&Arc<[u32]>> {
        self.whole()?.order.as_ref()
    }

    /// Whether one kernel can take the rows of both.
    pub(crate) fn stacks_with(&self, other: &Self) -> bool {
        (self.format(), self.order()) == (other.format(), other.order())
    }

    /// See [`Tensor::quantized_as`].
    pub fn quantized(self, scheme: Scheme) -> Self {
        let format = scheme.in_model_of(self.float);
        self.quantized_as(format)
    }

    /// Quantises the matrix, unless it is already quantised or its rows are not whole groups.
    /// Random weights can take any format, and others only affine pairs and FP8.
    pub fn quantized_as(self, format: Format) -> Self {
        let codes = match self.origin {
            Origin::Quantized { .. } => return self,
            Origin::Random { seed, spread, .. } => Codes::Random { seed, spread },
            _ if rounding::can_make(format) => Codes::Rounded(self.clone()),
            _ => return self,
        };
        let whole = Quantized { format, codes, order: None };
        Self::from_codes(&self.shape, self.float, whole).unwrap_or(self)
    }

    /// The transposes of a stack of matrices, if they can stay quantised.
    pub(crate) fn transposed_codes(&self, shape: [usize; 3]) -> Option<Self> {
        let Quantized { format, codes: Codes::Tables(tables), .. } = self.whole()? else {
            return None;
        };
        let [count, rows, columns] = shape;
        Self::from_codes(&[count, columns, rows], self.float, tables.transposed(*format, shape)?)
            .ok()
    }

    /// Appends these rows of a quantised tensor, with the columns in [`Tensor::order`].
    pub(crate) fn read_codes(&self, rows: Range<usize>, into: &mut Rows) -> Result<()> {
        let Origin::Quantized { whole, first } = &self.origin else {
            bail!("this matrix is not quantised")
        };
        let (rows, width) = (first + rows.start..first + rows.end, self.width());
        match &whole.codes {
            Codes::Tables(tables) => tables.read(whole, rows, width, into)?,
            Codes::Ggml(kind, bytes) => {
                kind.read(bytes, rows.start * width..rows.end * width, into)?
            }
            Codes::Reordered(stored, order) => {
                order[rows].iter().try_for_each(|&row| stored.read_codes(row..row + 1, into))?;
            }
            Codes::Rounded(plain) => {
                let values = plain.read::<f32>(rows.start * width..rows.end * width)?;
                rounding::round(&values, width, whole.format, into);
            }
            &Codes::Random { seed, spread } => {
                for row in rows {
                    random::push_row(
                        whole.format,
                        width,
                        seed ^ ((row as u64) << 32),
                        spread,
                        into,
                    );
                }
            }
        }
        into.center(whole.format.scheme);
        Ok(())
    }

    /// The values of these rows of a quantised tensor, with the columns in the inputs' order.
    pub(crate) fn dequantize(&self, rows: Range<usize>, scheme: Scheme) -> Result<Vec<f32>> {
        let mut read = Rows::default();
        self.read_codes(rows, &mut read)?;
        let mut values = read.values(scheme);
        if let Some(order) = self.order() {
            values.chunks_mut(order.len()).for_each(|row| unsort(row, order));
        }
        Ok(values)
    }
}

/// Puts a row of sorted columns back in the inputs' order.
pub(crate) fn unsort(row: &mut [f32], order: &[u32]) {
    let sorted = row.to_vec();
    order.iter().zip(sorted).for_each(|(&input, value)| row[input as usize] = value);
}

impl Bytes {
    pub fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        self.file.read_exact_at(&mut bytes, self.offset + range.start as u64)?;
        Ok(bytes)
    }
}
