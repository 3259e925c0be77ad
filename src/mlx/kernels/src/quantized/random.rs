//! Random weights in any format, to measure speed without a checkpoint.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::numbers::{exponent_of, from_fp8, power_of_two, to_fp8};
use super::{Factors, Format, Rows, SUPER_BLOCK, Scheme};
use crate::Float;

/// The largest multiple of a unit that a small scale is given.
const MOST_UNITS: f32 = 32.0;

impl Scheme {
    /// The scale and the bias with which random codes lie within about `spread` of zero.
    fn factors_to_span(self, spread: f32) -> [f32; 2] {
        match self {
            Self::Affine { bits, .. } => [2.0 * spread / ((1 << bits) - 1) as f32, -spread],
            Self::Mxfp4 => [power_of_two(exponent_of(spread / 3.0)), 0.0],
            Self::Nvfp4 => [spread / 5.0, 0.0],
            Self::Iq4Nl => [spread / 120.0, 0.0],
            // Most of E4M3's codes are far smaller than its largest.
            Self::Fp8 { .. } => [spread / 170.0, 0.0],
        }
    }
}

/// Appends a row whose factors are exact in `format`.
pub fn push_row(format: Format, width: usize, seed: u64, spread: f32, into: &mut Rows) {
    let (Format { scheme, factors }, mut rng) = (format, SmallRng::seed_from_u64(seed));
    let start = into.packed.len();
    into.packed.resize(start + width * scheme.bits() / 8, 0);
    rng.fill(&mut into.packed[start..]);
    if let Scheme::Fp8 { .. } = scheme {
        // Two codes are NaN.
        into.packed[start..].iter_mut().for_each(|code| *code -= u8::from(*code & 0x7f == 0x7f));
    }
    let units = scheme.factors_to_span(spread).map(|it| Float::F16.round(it / MOST_UNITS));
    let times = |size: f32| units.map(|unit| (size * MOST_UNITS).round() * unit);
    for _ in 0..width / scheme.group(width) {
        let size = rng.random_range(0.5..1.0);
        let [scale, bias] = scheme.factors_to_span(spread * size);
        let (scale, bias) = match factors {
            Factors::Pairs(float) => (float.round(scale), Some(float.round(bias))),
            Factors::Scales(float) => (float.round(scale), None),
            Factors::ZeroPoints(float) => {
                let zero = scheme.middle() - f32::from(u8::from(rng.random::<bool>()));
                (float.round(scale), Some(-zero * float.round(scale)))
            }
            Factors::Exponents => (power_of_two(exponent_of(scale)), None),
            Factors::Fp8 => (from_fp8(to_fp8(size * MOST_UNITS)) * units[0], None),
            Factors::Nested { has_bias } => (times(size)[0], has_bias.then(|| times(size)[1])),
        };
        into.scales.push(scale);
        into.biases.extend(bias);
    }
    let count = match factors {
        Factors::Nested { .. } => width / SUPER_BLOCK,
        Factors::Fp8 => 1,
        _ => 0,
    };
    into.units.extend(std::iter::repeat_n(units, count));
}
