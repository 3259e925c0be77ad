//! The few layouts onto which every file format maps.

use anyhow::{Result, ensure};

use super::numbers::{FP4, IQ4};
use crate::Float;

/// The weights of a K-quant's super-block, whose groups share a unit.
pub const SUPER_BLOCK: usize = 256;

/// What a code means, and how many codes share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scheme {
    /// `code * scale + bias`. Make it with [`Scheme::affine`].
    #[non_exhaustive]
    Affine { bits: usize, group: usize },
    /// A 4-bit float times a power of two, in groups of 32.
    Mxfp4,
    /// A 4-bit float times a scale, in groups of 16.
    Nvfp4,
    /// One of sixteen uneven levels times a scale, in groups of 32.
    Iq4Nl,
    /// An E4M3 float times a scale. With no group, each row has one scale.
    Fp8 { group: Option<usize> },
}

/// The least that holds a matrix's scales and biases exactly. A kernel may keep them so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factors {
    /// A scale and a bias.
    Pairs(Float),
    /// Only a scale. An affine scheme's middle code is zero.
    Scales(Float),
    /// A scale, and the code that is zero.
    ZeroPoints(Float),
    /// A power of two.
    Exponents,
    /// An E4M3 float times the row's unit.
    Fp8,
    /// A signed byte times the super-block's unit, which is an f16. So is the bias if there is one;
    /// otherwise an affine scheme's middle code is zero.
    Nested { has_bias: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    pub scheme: Scheme,
    pub factors: Factors,
}

impl Scheme {
    pub fn affine(bits: usize, group: usize) -> Result<Self> {
        ensure!(matches!(bits, 2..=6 | 8), "bits must be 2, 3, 4, 5, 6 or 8, not {bits}");
        ensure!(
            matches!(group, 16 | 32 | 64 | 128),
            "group_size must be 16, 32, 64 or 128, not {group}"
        );
        Ok(Self::Affine { bits, group })
    }

    /// FP8 in rows of `width`, where each `block` of weights shares a scale.
    pub fn fp8(block: usize, width: usize) -> Self {
        Self::Fp8 { group: (block < width).then(|| Self::common_group(block, width)) }
    }

    /// The largest group that kernels take and that lies within one `block`, in rows of `width`.
    /// A larger block, or a row that ends in part of one, repeats its scale for several groups.
    pub fn common_group(block: usize, width: usize) -> usize {
        1 << (block | width | 128).trailing_zeros()
    }

    pub fn bits(self) -> usize {
        match self {
            Self::Affine { bits, .. } => bits,
            Self::Mxfp4 | Self::Nvfp4 | Self::Iq4Nl => 4,
            Self::Fp8 { .. } => 8,
        }
    }

    /// How many weights share a scale, in a row of `width`.
    pub fn group(self, width: usize) -> usize {
        match self {
            Self::Affine { group, .. } => group,
            Self::Mxfp4 | Self::Iq4Nl => 32,
            Self::Nvfp4 => 16,
            Self::Fp8 { group } => group.unwrap_or(width),
        }
    }

    /// The values of the codes, for the schemes that look them up in a table of sixteen.
    pub fn levels(self) -> Option<[f32; 16]> {
        match self {
            Self::Mxfp4 | Self::Nvfp4 => Some(FP4),
            Self::Iq4Nl => Some(IQ4.map(f32::from)),
            Self::Affine { .. } | Self::Fp8 { .. } => None,
        }
    }

    pub fn is_affine(self) -> bool {
        matches!(self, Self::Affine { .. })
    }

    /// The code that is zero in an affine scheme that stores no bias.
    pub(crate) fn middle(self) -> f32 {
        (1 << (self.bits() - 1)) as f32
    }

    pub fn with(self, factors: Factors) -> Format {
        Format { scheme: self, factors }
    }

    /// The scheme as it is commonly stored, in a model of this type.
    pub fn in_model_of(self, float: Float) -> Format {
        self.with(match self {
            Self::Affine { .. } => Factors::Pairs(float),
            Self::Mxfp4 => Factors::Exponents,
            Self::Nvfp4 => Factors::Fp8,
            Self::Iq4Nl => Factors::Scales(float),
            Self::Fp8 { .. } => Factors::Scales(Float::F32),
        })
    }
}

impl Format {
    /// The number of which a row's width must be a multiple.
    pub fn width_step(self) -> usize {
        match (self.scheme, self.factors) {
            (_, Factors::Nested { .. }) => SUPER_BLOCK,
            (Scheme::Fp8 { group }, _) => group.unwrap_or(1),
            // Whole numbers are multiplied 32 at a time.
            (scheme, _) => scheme.group(0).max(32),
        }
    }

    /// The size of a row's factors.
    pub(crate) fn factor_bytes(self, width: usize) -> usize {
        let groups = width / self.scheme.group(width);
        match self.factors {
            Factors::Pairs(float) => groups * 2 * float.bytes(),
            Factors::Scales(float) => groups * float.bytes(),
            Factors::ZeroPoints(float) => groups * (float.bytes() + 1),
            Factors::Exponents => groups,
            Factors::Fp8 => groups + size_of::<f32>(),
            Factors::Nested { has_bias } => {
                (groups + width / SUPER_BLOCK * Float::F16.bytes()) * (1 + usize::from(has_bias))
            }
        }
    }

    /// The size of a row with its factors.
    pub fn row_bytes(self, width: usize) -> usize {
        width * self.scheme.bits() / 8 + self.factor_bytes(width)
    }
}

impl std::fmt::Display for Scheme {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Affine { bits, .. } => write!(f, "{bits}-bit"),
            Self::Mxfp4 => f.write_str("mxfp4"),
            Self::Nvfp4 => f.write_str("nvfp4"),
            Self::Iq4Nl => f.write_str("iq4"),
            Self::Fp8 { .. } => f.write_str("fp8"),
        }
    }
}
