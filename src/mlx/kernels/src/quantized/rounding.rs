//! Quantises plain weights at load.

use super::numbers::{FP8_MAX, to_fp8};
use super::{Factors, Format, Rows, Scheme};
use crate::Float;
use crate::cpu::{Stored, math, vectorized, with_stored};

const MAX_GROUP: usize = 128;

/// How far each end of a group's range is moved in, in steps between codes. Each pair of insets
/// puts the codes elsewhere among the values, and the best has about a tenth less error than none.
const INSETS: [f32; 4] = [0.0, 0.2, 0.4, 0.6];

pub fn can_make(Format { scheme, factors }: Format) -> bool {
    matches!(
        (scheme, factors),
        (Scheme::Affine { .. }, Factors::Pairs(_))
            | (Scheme::Fp8 { .. }, Factors::Scales(Float::F32))
    )
}

/// Appends rows of `width` values, in a format that [`can_make`] accepts.
pub fn round(values: &[f32], width: usize, format: Format, into: &mut Rows) {
    let (bits, group) = (format.scheme.bits(), format.scheme.group(width));
    let mut codes = vec![0; values.len()];
    let groups = values.chunks_exact(group).zip(codes.chunks_exact_mut(group));
    match format.factors {
        Factors::Pairs(float) => with_stored!(float, |W| round_affine::<W>(groups, bits, into)),
        _ => round_to_fp8(groups, into),
    }
    into.push_codes(&codes, bits);
}

/// A NaN among the values reaches the scale.
fn round_to_fp8<'a>(groups: impl Iterator<Item = (&'a [f32], &'a mut [u8])>, into: &mut Rows) {
    vectorized!(|_simd| for (values, codes) in groups {
        let peak = values.iter().fold(0, |peak, value| peak.max(value.abs().to_bits()));
        let scale = f32::from_bits(peak) / FP8_MAX;
        let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
        codes.iter_mut().zip(values).for_each(|(code, value)| *code = to_fp8(value * inverse));
        into.scales.push(scale);
    });
}

/// The factors are exact in `W`.
fn round_affine<'a, W: Stored>(
    groups: impl Iterator<Item = (&'a [f32], &'a mut [u8])>,
    bits: usize,
    into: &mut Rows,
) {
    let (top, mut room) = (((1 << bits) - 1) as f32, [0.0; MAX_GROUP]);
    vectorized!(|_simd| for (values, codes) in groups {
        let room = &mut room[..values.len()];
        let factors = best_factors::<W>(values, top, room);
        nearest_codes(values, factors, top, room);
        codes.iter_mut().zip(room).for_each(|(code, nearest)| *code = whole(*nearest));
        into.scales.push(factors[0]);
        into.biases.push(factors[1]);
    });
}

/// The scale and the bias with the least squared error that a short search finds. A NaN among the
/// values makes both NaN.
#[inline(always)]
fn best_factors<W: Stored>(values: &[f32], top: f32, room: &mut [f32]) -> [f32; 2] {
    room.iter_mut().zip(values).for_each(|(negated, value)| *negated = -value);
    let (least, most) = (-math::max(room), math::max(values));
    let step = (most - least) / top;
    let mut best = Candidate { error: f32::INFINITY, factors: [f32::NAN; 2] };
    for low in INSETS {
        for high in INSETS {
            let factors = [step * (top - low - high) / top, least + low * step];
            best.keep_if_better::<W>(factors, values, top, room);
        }
    }
    nearest_codes(values, best.factors, top, room);
    if let Some(refitted) = fit(values, room) {
        best.keep_if_better::<W>(refitted, values, top, room);
    }
    best.factors
}

struct Candidate {
    error: f32,
    factors: [f32; 2],
}

impl Candidate {
    /// Adopts these factors, rounded as they would be stored, if they have less error.
    #[inline(always)]
    fn keep_if_better<W: Stored>(
        &mut self,
        factors: [f32; 2],
        values: &[f32],
        top: f32,
        room: &mut [f32],
    ) {
        let factors @ [scale, bias] = factors.map(|factor| W::narrow(factor).widen());
        nearest_codes(values, factors, top, room);
        room.iter_mut().zip(values).for_each(|(code, value)| *code = *code * scale + bias - value);
        let error = math::dot(room, room);
        if error < self.error {
            *self = Self { error, factors };
        }
    }
}

/// The same as a cast for 0 to 255, without the cast's checks.
#[inline(always)]
fn whole(code: f32) -> u8 {
    (code + (1 << 23) as f32).to_bits() as u8
}

#[inline(always)]
fn nearest_codes(values: &[f32], [scale, bias]: [f32; 2], top: f32, codes: &mut [f32]) {
    let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
    for (code, value) in codes.iter_mut().zip(values) {
        *code = ((value - bias) * inverse).round_ties_even().clamp(0.0, top);
    }
}

/// The scale and the bias with the least squared error for these codes, unless all are the same.
#[inline(always)]
fn fit(values: &[f32], codes: &[f32]) -> Option<[f32; 2]> {
    let count = values.len() as f32;
    let (code_sum, value_sum) = (math::sum(codes), math::sum(values));
    let variance = math::dot(codes, codes) - code_sum * code_sum / count;
    let scale = (math::dot(codes, values) - code_sum * value_sum / count) / variance;
    (variance != 0.0).then_some([scale, (value_sum - scale * code_sum) / count])
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn through_codes(values: &[f32], scheme: Scheme) -> Vec<f32> {
        let mut rows = Rows::default();
        round(values, values.len(), scheme.in_model_of(Float::Bf16), &mut rows);
        rows.values(scheme)
    }

    #[test]
    fn the_error_is_below_that_of_codes_that_span_the_range() {
        let mut rng = SmallRng::seed_from_u64(1);
        for (bits, group) in [(2, 32), (3, 64), (4, 64), (5, 128), (6, 32), (8, 64)] {
            let values: Vec<f32> = (0..4096).map(|_| rng.random_range(-1.0..1.0)).collect();
            let rounded = through_codes(&values, Scheme::affine(bits, group).unwrap());
            let squares: f32 = values.iter().zip(rounded).map(|(a, b)| (a - b).powi(2)).sum();
            let step = 2.0 / ((1 << bits) - 1) as f32;
            assert!(squares / 4096.0 < 0.9 * step * step / 12.0, "{bits} bits: {squares}");
        }
    }

    #[test]
    fn fp8_keeps_three_bits_of_each_value_and_a_row_of_zeros() {
        let (mut rng, scheme) = (SmallRng::seed_from_u64(2), Scheme::Fp8 { group: None });
        let values: Vec<f32> = (0..100).map(|_| rng.random_range(-0.03..0.03)).collect();
        for (value, rounded) in values.iter().zip(through_codes(&values, scheme)) {
            assert!((value - rounded).abs() <= value.abs() / 16.0, "{value} became {rounded}");
        }
        assert_eq!(through_codes(&[0.0; 5], scheme), [0.0; 5]);
    }

    #[test]
    fn a_constant_group_is_exact_and_a_nan_stays() {
        let scheme = Scheme::affine(4, 32).unwrap();
        for constant in [0.0, -1.5] {
            assert_eq!(through_codes(&[constant; 32], scheme), [constant; 32]);
        }
        let mut values = [1.0; 32];
        values[7] = f32::NAN;
        assert!(through_codes(&values, scheme)[7].is_nan());
    }
}
