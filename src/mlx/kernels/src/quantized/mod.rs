//! Quantised weights in MLX's formats, before any kernel has taken them.
//!
//! A row is cut into groups. Each weight is a code of a few bits, and each group has the factors
//! that turn its codes into values.

mod rounding;

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Result, ensure};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::cpu::{Stored, with_stored};
use crate::{Float, Origin, Tensor};

/// The values of mxfp4's codes.
pub(crate) const FP4: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scheme {
    /// `code * scale + bias`. Make it with [`Scheme::affine`].
    #[non_exhaustive]
    Affine { bits: usize, group: usize },
    /// A 4-bit float times a power of two.
    Mxfp4,
}

#[derive(Debug)]
pub struct Quantized {
    pub scheme: Scheme,
    pub codes: Codes,
}

#[derive(Debug)]
pub enum Codes {
    /// Packed from the lowest bit up, with a scale and a bias for each group.
    Affine { packed: Bytes, scales: Tensor, biases: Tensor },
    /// Packed from the lowest bit up, with an exponent byte for each group.
    Mxfp4 { packed: Bytes, exponents: Bytes },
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

/// Some rows of a quantised matrix, in memory.
#[derive(Default)]
pub(crate) struct Rows {
    pub packed: Vec<u8>,
    pub scales: Vec<f32>,
    /// Empty for mxfp4.
    pub biases: Vec<f32>,
}

impl Scheme {
    pub fn affine(bits: usize, group: usize) -> Result<Self> {
        ensure!(matches!(bits, 2..=6 | 8), "bits must be 2, 3, 4, 5, 6 or 8, not {bits}");
        ensure!(matches!(group, 32 | 64 | 128), "group_size must be 32, 64 or 128, not {group}");
        Ok(Self::Affine { bits, group })
    }

    pub fn bits(self) -> usize {
        if let Self::Affine { bits, .. } = self { bits } else { 4 }
    }

    pub fn group(self) -> usize {
        if let Self::Affine { group, .. } = self { group } else { 32 }
    }

    /// The size of one group's scale and bias, or of its exponent.
    pub fn factor_bytes(self, float: Float) -> usize {
        if self == Self::Mxfp4 { 1 } else { 2 * float.bytes() }
    }

    /// The size of `count` weights with their factors.
    pub fn bytes(self, count: usize, float: Float) -> usize {
        count / self.group() * (self.group() * self.bits() / 8 + self.factor_bytes(float))
    }

    /// The scale and the bias with which all the codes span `spread` on each side of zero.
    pub(crate) fn factors_to_span(self, spread: f32) -> [f32; 2] {
        match self {
            Self::Affine { bits, .. } => [2.0 * spread / ((1 << bits) - 1) as f32, -spread],
            Self::Mxfp4 => [power_of_two(exponent_of(spread / 3.0)), 0.0],
        }
    }
}

impl std::fmt::Display for Scheme {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Affine { bits, .. } => write!(f, "{bits}-bit"),
            Self::Mxfp4 => f.write_str("mxfp4"),
        }
    }
}

impl Tensor {
    /// Makes a quantised tensor. `float` is the type of the scales.
    pub fn from_codes(shape: &[usize], float: Float, scheme: Scheme, codes: Codes) -> Self {
        let origin = Origin::Quantized { whole: Arc::new(Quantized { scheme, codes }), first: 0 };
        Self { shape: shape.to_vec(), float, origin }
    }

    pub fn scheme(&self) -> Option<Scheme> {
        let Origin::Quantized { whole, .. } = &self.origin else { return None };
        Some(whole.scheme)
    }

    /// Quantises the matrix, unless it is already quantised or its rows are not whole groups. Only
    /// random weights can be made mxfp4.
    pub fn quantized(self, scheme: Scheme) -> Self {
        let codes = match self.origin {
            _ if !self.width().is_multiple_of(scheme.group()) => return self,
            Origin::Quantized { .. } => return self,
            Origin::Random { seed, spread, .. } => Codes::Random { seed, spread },
            _ if scheme == Scheme::Mxfp4 => return self,
            _ => Codes::Rounded(self.clone()),
        };
        Self::from_codes(&self.shape, self.float, scheme, codes)
    }

    /// Appends these rows of a quantised tensor.
    pub(crate) fn read_codes(&self, rows: Range<usize>, into: &mut Rows) -> Result<()> {
        let Origin::Quantized { whole, first } = &self.origin else {
            anyhow::bail!("this matrix is not quantised")
        };
        let (rows, scheme) = (first + rows.start..first + rows.end, whole.scheme);
        let in_units = |a_row: usize| rows.start * a_row..rows.end * a_row;
        let (bytes, groups) = (self.width() * scheme.bits() / 8, self.width() / scheme.group());
        match &whole.codes {
            Codes::Affine { packed, scales, biases } => {
                into.packed.extend(packed.read(in_units(bytes))?);
                into.scales.extend(scales.read::<f32>(in_units(groups))?);
                into.biases.extend(biases.read::<f32>(in_units(groups))?);
            }
            Codes::Mxfp4 { packed, exponents } => {
                into.packed.extend(packed.read(in_units(bytes))?);
                into.scales.extend(exponents.read(in_units(groups))?.into_iter().map(power_of_two));
            }
            Codes::Rounded(plain) => {
                let values = plain.read::<f32>(in_units(self.width()))?;
                with_stored!(self.float, |W| rounding::round::<W>(&values, scheme, into));
            }
            Codes::Random { seed, spread } => {
                for row in rows {
                    let mut rng = SmallRng::seed_from_u64(seed ^ ((row as u64) << 32));
                    let start = into.packed.len();
                    into.packed.resize(start + bytes, 0);
                    rng.fill(&mut into.packed[start..]);
                    for _ in 0..groups {
                        let factors = scheme.factors_to_span(spread * rng.random_range(0.5..1.0));
                        let [scale, bias] =
                            with_stored!(self.float, |W| factors.map(|it| W::narrow(it).widen()));
                        into.scales.push(scale);
                        into.biases.extend((scheme != Scheme::Mxfp4).then_some(bias));
                    }
                }
            }
        }
        Ok(())
    }
}

impl Rows {
    pub fn values(&self, scheme: Scheme) -> Vec<f32> {
        let value = |(index, code): (usize, u8)| {
            let group = index / scheme.group();
            match scheme {
                Scheme::Affine { .. } => f32::from(code) * self.scales[group] + self.biases[group],
                Scheme::Mxfp4 => FP4[usize::from(code)] * self.scales[group],
            }
        };
        self.codes(scheme.bits()).into_iter().enumerate().map(value).collect()
    }

    /// Unpacks the codes into one byte each.
    pub fn codes(&self, bits: usize) -> Vec<u8> {
        let eight = |bytes: &[u8]| -> [u8; 8] {
            let word = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
            std::array::from_fn(|index| (word >> (index * bits) & ((1 << bits) - 1)) as u8)
        };
        self.packed.chunks_exact(bits).map(eight).collect::<Vec<_>>().into_flattened()
    }
}

impl Bytes {
    fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        self.file.read_exact_at(&mut bytes, self.offset + range.start as u64)?;
        Ok(bytes)
    }
}

/// An mxfp4 scale is the exponent field of an f32.
#[inline(always)]
pub(crate) fn power_of_two(exponent: u8) -> f32 {
    f32::from_bits(u32::from(exponent) << 23)
}

pub(crate) fn exponent_of(scale: f32) -> u8 {
    (scale.to_bits() >> 23) as u8
}
