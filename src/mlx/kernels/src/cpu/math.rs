//! Plain loops that the compiler vectorises inside `vectorized!`, which changes none of their bits.

use pulp::{Scalar, Simd};

use super::PANEL;

/// `a * b + c`. It is fused only where that is one instruction.
#[inline(always)]
pub fn mul_add<S: Simd>(_: S, a: f32, b: f32, c: f32) -> f32 {
    if S::F32_LANES == 1 { a * b + c } else { a.mul_add(b, c) }
}

/// `e^x`, within two units in the last place. It is zero under -87, and saturates above 88.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    fused_exp(Scalar, x)
}

/// [`exp`] in half the instructions, for hot loops inside `vectorized!`.
#[inline(always)]
pub fn fused_exp<S: Simd>(simd: S, x: f32) -> f32 {
    /// Adding this rounds to a whole number and leaves it in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    /// ln 2 in two parts, of which the first multiplies exactly.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

    let bounded = x.clamp(-87.0, 88.0);
    let rounded = mul_add(simd, bounded, std::f32::consts::LOG2_E, ROUNDER);
    let power = rounded - ROUNDER;
    let rest = mul_add(simd, power, -LN_2_LOW, mul_add(simd, power, -LN_2_HIGH, bounded));
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = mul_add(simd, series, rest, 1.0 / factorial);
    }
    let scale = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * scale }
}

/// Folds element `i` into lane `i % PANEL`, so that whole panels of padding change nothing.
#[inline(always)]
fn fold_lanes(values: &[f32], start: f32, fold: impl Fn(f32, f32) -> f32) -> [f32; PANEL] {
    let mut lanes = [start; PANEL];
    let (panels, rest) = values.as_chunks::<PANEL>();
    for panel in panels {
        for lane in 0..PANEL {
            lanes[lane] = fold(lanes[lane], panel[lane]);
        }
    }
    for (lane, &value) in lanes.iter_mut().zip(rest) {
        *lane = fold(*lane, value);
    }
    lanes
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    fold_lanes(values, 0.0, |total, value| total + value).iter().sum()
}

/// The largest value, ignoring NaN.
#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    let larger = |best: f32, value: f32| if value > best { value } else { best };
    fold_lanes(values, f32::NEG_INFINITY, larger).into_iter().fold(f32::NEG_INFINITY, larger)
}

/// Divides by the root mean square and multiplies by `weight`.
#[inline(always)]
pub fn rms_norm(values: &mut [f32], weight: &[f32], eps: f32) {
    let squares: f32 = fold_lanes(values, 0.0, |total, value| total + value * value).iter().sum();
    let scale = (squares / values.len() as f32 + eps).sqrt().recip();
    for (value, weight) in values.iter_mut().zip(weight) {
        *value = *value * scale * weight;
    }
}

/// Applies RoPE, pairing element `i` with `i + frequencies`. `rotation` is cosines, then sines.
#[inline(always)]
pub fn rotate(head: &mut [f32], rotation: &[f32]) {
    let (cos, sin) = rotation.split_at(rotation.len() / 2);
    let (xs, ys) = head.split_at_mut(cos.len());
    for ((x, y), (cos, sin)) in xs.iter_mut().zip(ys).zip(cos.iter().zip(sin)) {
        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
    }
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a_panels, a_rest), (b_panels, b_rest)) = (a.as_chunks::<PANEL>(), b.as_chunks::<PANEL>());
    let mut lanes = [0.0; PANEL];
    for (a, b) in a_panels.iter().zip(b_panels) {
        for lane in 0..PANEL {
            lanes[lane] += a[lane] * b[lane];
        }
    }
    lanes.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

/// The indices of the `count` highest values, highest first. Among ties, the lower comes first.
pub fn highest(values: &[f32], count: usize) -> Vec<usize> {
    let mut best: Vec<usize> = Vec::with_capacity(count + 1);
    if count > 0 {
        for (index, &value) in values.iter().enumerate() {
            if best.len() < count || value > values[best[count - 1]] {
                best.insert(best.partition_point(|&other| values[other] >= value), index);
                best.truncate(count);
            }
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_follows_the_standard_library() {
        for step in -87_000..88_000 {
            let x = step as f32 / 1000.0;
            let want = f64::from(x).exp();
            for got in [exp(x), crate::cpu::vectorized!(|simd| fused_exp(simd, x))] {
                assert!(
                    (f64::from(got) - want).abs() <= 2.0 * f64::from(f32::EPSILON) * want,
                    "{x}"
                );
            }
        }
        assert_eq!([exp(0.0), exp(-100.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
        assert!(exp(f32::NAN).is_nan());
    }
}
