//! The small number types that codes and scales have.

/// The values of E2M1's codes.
pub const FP4: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// The values of IQ4_NL's codes.
pub const IQ4: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

pub const FP8_MAX: f32 = 448.0;

/// The least normal E4M3 float.
const FP8_NORMAL: f32 = 1.0 / 64.0;

/// An f32 has this many more bits of mantissa than an E4M3 float.
const FP8_SHIFT: u32 = 20;

/// The difference between the two types' exponent biases, in an f32's bits.
const FP8_REBIAS: u32 = (127 - 7) << 23;

/// The value of an E4M3 code. It has no branch, so that loops over it are vectorised. The code for
/// NaN reads as 480, which it would be if it were a number.
#[inline(always)]
pub fn from_fp8(code: u8) -> f32 {
    let code = u32::from(code);
    let normal = f32::from_bits(((code & 0x7f) << FP8_SHIFT) + FP8_REBIAS);
    // A subnormal has gained a leading one. Taking it off lowers only the subnormals.
    let subnormal = 2.0 * normal - FP8_NORMAL;
    let size = if subnormal < normal { subnormal } else { normal };
    f32::from_bits(size.to_bits() | (code & 0x80) << 24)
}

/// The nearest E4M3 code, with ties to even. It saturates.
#[inline(always)]
pub fn to_fp8(value: f32) -> u8 {
    /// The last bit of this number is worth the least subnormal.
    const ROUNDER: f32 = (1 << 14) as f32;
    let size = value.abs().min(FP8_MAX);
    let (bits, below_half) = (size.to_bits(), (1 << (FP8_SHIFT - 1)) - 1);
    let rounded = bits.wrapping_add(below_half + (bits >> FP8_SHIFT & 1));
    let normal = rounded.wrapping_sub(FP8_REBIAS) >> FP8_SHIFT;
    let code = if size < FP8_NORMAL { (size + ROUNDER).to_bits() } else { normal };
    (code & 0x7f | value.to_bits() >> 24 & 0x80) as u8
}

/// The value of an E8M0 code, which is the exponent field of an f32.
#[inline(always)]
pub fn power_of_two(exponent: u8) -> f32 {
    f32::from_bits((u32::from(exponent) << 23).max(1 << 22))
}

pub fn exponent_of(scale: f32) -> u8 {
    (scale.to_bits() >> 23) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_fp8_code_has_its_value_and_is_nearest_to_what_lies_around_it() {
        for code in 0..0x7f_u8 {
            let (exponent, mantissa) = (i32::from(code >> 3), f32::from(code & 7) / 8.0);
            let leading = if exponent == 0 { 0.0 } else { 1.0 };
            let value = (leading + mantissa) * 2f32.powi(exponent.max(1) - 7);
            assert_eq!([from_fp8(code), from_fp8(code | 0x80)], [value, -value]);
            assert_eq!([to_fp8(value), to_fp8(-value)], [code, code | 0x80]);
            if code > 0 {
                let tie = f32::midpoint(from_fp8(code - 1), value);
                let around = [tie.next_down(), tie, tie.next_up()];
                assert_eq!(around.map(to_fp8), [code - 1, code & !1, code]);
            }
        }
        assert_eq!(from_fp8(to_fp8(1e9)), FP8_MAX);
    }
}
