//! The KV cache's formats: the checkpoint's float type, or quantised codes.
//!
//! Before it is quantised, a head's vector gets a Hadamard transform, which spreads its few large
//! elements over all the others. One scale then serves the whole vector. Queries get the same
//! transform, which leaves their scores unchanged, and results are transformed back.

use half::bf16;

use crate::quantized::numbers::{FP8_MAX, from_fp8, to_fp8};

/// The largest transform that fits a CUDA warp, whose lanes hold four results each.
const MAX_HADAMARD: usize = 128;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KvFormat {
    /// The checkpoint's own type.
    #[default]
    Float,
    Q8,
    /// E4M3.
    Fp8,
    Q4,
}

/// Element `x` is kept as the code nearest to `x / scale + middle`, or as the FP8 float
/// nearest to `x / scale`. The scale is a bf16.
#[derive(Clone, Copy)]
pub struct Codes {
    pub bits: usize,
    pub is_fp8: bool,
}

impl KvFormat {
    pub(super) fn codes(self) -> Option<Codes> {
        match self {
            Self::Float => None,
            Self::Q8 | Self::Fp8 => Some(Codes { bits: 8, is_fp8: self == Self::Fp8 }),
            Self::Q4 => Some(Codes { bits: 4, is_fp8: false }),
        }
    }
}

impl Codes {
    /// How far the codes reach on each side of zero.
    pub const fn half(self) -> f32 {
        if self.is_fp8 { FP8_MAX } else { (1 << (self.bits - 1)) as f32 }
    }

    pub const fn middle(self) -> f32 {
        self.half() - 0.5
    }

    /// The size of one quantised vector, with its scale.
    pub fn bytes(self, dim: usize) -> usize {
        dim * self.bits / 8 + size_of::<bf16>()
    }

    /// The scale for a transformed vector. It is NaN if any element is, so that the row
    /// still fails.
    #[inline(always)]
    pub fn scale_of(self, turned: &[f32]) -> bf16 {
        let largest = turned.iter().map(|element| element.abs().to_bits()).max().unwrap_or(0);
        bf16::from_f32(f32::from_bits(largest) / self.half())
    }

    #[inline(always)]
    pub fn encode(self, element: f32, scale: f32) -> u8 {
        if self.is_fp8 {
            return to_fp8(element / scale);
        }
        (element / scale + self.half()).min(2.0 * self.half() - 1.0) as u8
    }

    /// What the scale multiplies.
    #[inline(always)]
    pub fn decode(self, code: i32) -> f32 {
        if self.is_fp8 { from_fp8(code as u8) } else { code as f32 - self.middle() }
    }
}

/// The Hadamard transform applies to runs of this many elements.
pub fn hadamard_size(dim: usize) -> usize {
    (1 << dim.trailing_zeros()).min(MAX_HADAMARD)
}

/// Applies the normalised Hadamard transform, which is its own inverse.
#[inline(always)]
pub fn hadamard(vector: &mut [f32]) {
    let size = hadamard_size(vector.len());
    let (mut before, gain) = ([0.0; MAX_HADAMARD], (size as f32).sqrt().recip());
    for run in vector.chunks_exact_mut(size) {
        // Every round has the same shape, which the compiler vectorises.
        for _ in 0..size.ilog2() {
            before[..size].copy_from_slice(run);
            let (sums, differences) = run.split_at_mut(size / 2);
            let pairs = before.as_chunks::<2>().0;
            for ((sum, difference), [a, b]) in sums.iter_mut().zip(differences).zip(pairs) {
                (*sum, *difference) = (a + b, a - b);
            }
        }
        run.iter_mut().for_each(|element| *element *= gain);
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn a_lone_outlier_is_spread_evenly() {
        let mut vector = [0.0; 64];
        vector[37] = 8.0;
        hadamard(&mut vector);
        assert_eq!(vector.map(f32::abs), [1.0; 64]);
    }

    #[test]
    fn a_vector_comes_back_within_half_a_step() {
        let mut rng = SmallRng::seed_from_u64(0);
        for (dim, bits) in [10, 64, 96, 512].into_iter().flat_map(|dim| [(dim, 4), (dim, 8)]) {
            for spread in [0.0, 1e-20, 1.0, 1e9] {
                let vector = Vec::from_iter((0..dim).map(|_| spread * rng.random_range(-1.0..1.0)));
                let (codes, mut kept) = (Codes { bits, is_fp8: false }, vector.clone());
                hadamard(&mut kept);
                let scale = codes.scale_of(&kept).to_f32();
                for element in &mut kept {
                    *element = codes.decode(codes.encode(*element, scale).into()) * scale;
                }
                hadamard(&mut kept);
                let squares = kept.iter().zip(&vector).map(|(a, b)| f64::from(a - b).powi(2));
                let error = (squares.sum::<f64>() / dim as f64).sqrt();
                assert!(
                    error <= f64::from(scale) / 2.0,
                    "{dim} elements of {spread} in {bits} bits"
                );
            }
        }
        assert!(Codes { bits: 8, is_fp8: false }.scale_of(&[1.0, f32::NAN, 2.0]).is_nan());
    }
}
