//! The types that panels are kept in, and how a row of each widens to f32.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as x86;

use bytemuck::Pod;
use half::{bf16, f16};
use pulp::Simd;

use super::{Lanes, PANEL, from_fn};
use crate::Float;

/// A type that weights, keys and values are kept in.
pub trait Stored: Pod + Send + Sync {
    const FLOAT: Float;

    fn narrow(value: f32) -> Self;

    fn widen(self) -> f32;

    /// Where a column lies in a panel's row.
    #[inline(always)]
    fn place(column: usize) -> usize {
        column
    }

    fn widen_lanes<S: Simd>(simd: S, row: &[Self; PANEL]) -> Lanes;
}

impl Stored for f32 {
    const FLOAT: Float = Float::F32;

    fn narrow(value: f32) -> Self {
        value
    }

    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn widen_lanes<S: Simd>(_: S, row: &[Self; PANEL]) -> Lanes {
        Lanes(*row)
    }
}

impl Stored for bf16 {
    const FLOAT: Float = Float::Bf16;

    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }

    /// Columns `c` and `c + 8` share a 32-bit word, so that one load, a shift and a mask give all
    /// sixteen in order.
    #[inline(always)]
    fn place(column: usize) -> usize {
        column % 8 * 2 + column / 8
    }

    #[inline(always)]
    fn widen_lanes<S: Simd>(simd: S, row: &[Self; PANEL]) -> Lanes {
        split_words(simd, bytemuck::cast(*row))
    }
}

impl Stored for f16 {
    const FLOAT: Float = Float::F16;

    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }

    /// The conversion is exact, and avoids subnormal f32 arithmetic, which can be very slow.
    #[inline(always)]
    fn widen_lanes<S: Simd>(simd: S, row: &[Self; PANEL]) -> Lanes {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: only AVX2 and AVX-512 have vectors of these widths.
        unsafe {
            if S::F32_LANES == PANEL {
                return bytemuck::cast(x86::_mm512_cvtph_ps(bytemuck::cast(*row)));
            } else if S::F32_LANES == PANEL / 2 {
                let [low, high] = bytemuck::cast(*row);
                return bytemuck::cast([widen_eight(low), widen_eight(high)]);
            }
        }
        let mut lanes = Lanes(from_fn(|at| f32::from_bits(u32::from(row[at].to_bits()) << 16)));
        for vector in lanes.vectors_mut::<S>() {
            let bits = simd.transmute_u32s_f32s(*vector);
            let sign = simd.and_u32s(bits, simd.splat_u32s(1 << 31));
            // With the exponent's top three bits set, f16's infinity and NaN become f32's.
            let moved = simd.wrapping_dyn_shr_u32s(bits, simd.splat_u32s(3));
            let raised =
                simd.transmute_f32s_u32s(simd.or_u32s(moved, simd.splat_u32s(0x7000_0000)));
            let normal = simd.mul_f32s(raised, simd.splat_f32s(f32::from_bits((127 - 112) << 23)));
            // A subnormal f16 has gained a leading one. Taking it off lowers only the subnormals.
            let smallest = simd.splat_f32s(-f16::MIN_POSITIVE.to_f32_const());
            let subnormal = simd.mul_add_e_f32s(normal, simd.splat_f32s(2.0), smallest);
            *vector =
                simd.or_f32s(simd.min_f32s(normal, subnormal), simd.transmute_f32s_u32s(sign));
        }
        lanes
    }
}

/// `pulp` does not enable F16C, so its intrinsic would not be inlined.
#[cfg(target_arch = "x86_64")]
#[inline]
#[target_feature(enable = "avx2")]
fn widen_eight(halves: x86::__m128i) -> x86::__m256 {
    let wide;
    // SAFETY: every processor with AVX2 has F16C, and the instruction touches only these registers.
    unsafe {
        std::arch::asm!(
            "vcvtph2ps {}, {}", lateout(ymm_reg) wide, in(xmm_reg) halves,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    wide
}

/// Puts each 16-bit half in the top of a lane: the low halves first.
#[inline(always)]
fn split_words<S: Simd>(simd: S, words: [u32; PANEL / 2]) -> Lanes {
    #[cfg(target_arch = "x86_64")]
    if S::F32_LANES == PANEL {
        // A byte with its top bit set selects zero, and the rest count within their quarter.
        let order: [u32; PANEL] = std::array::from_fn(|lane| {
            0x0100_8080 + 0x0101_0000 * (lane % 4 * 4 + lane / 8 * 2) as u32
        });
        let (twice, order) = (bytemuck::cast([words; 2]), bytemuck::cast(order));
        // SAFETY: only AVX-512 has vectors of this width.
        return bytemuck::cast(unsafe { x86::_mm512_shuffle_epi8(twice, order) });
    }
    let mut lanes = Lanes::default();
    let (low, high) = lanes.vectors_mut::<S>().split_at_mut(PANEL / 2 / S::F32_LANES);
    for v in 0..low.len() {
        let words = &words[v * S::U32_LANES..][..S::U32_LANES];
        let words: S::u32s = bytemuck::pod_read_unaligned(bytemuck::cast_slice(words));
        low[v] = simd.transmute_f32s_u32s(simd.wrapping_dyn_shl_u32s(words, simd.splat_u32s(16)));
        high[v] = simd.transmute_f32s_u32s(simd.and_u32s(words, simd.splat_u32s(0xffff_0000)));
    }
    lanes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::{vectorized, widest};

    fn widens_every_value<W: Stored>() {
        let all: Vec<u16> = (0..=u16::MAX).collect();
        for row in bytemuck::cast_slice::<_, [W; PANEL]>(&all) {
            for lanes in [
                widest!(|simd| W::widen_lanes(simd, row)),
                vectorized!(|simd| W::widen_lanes(simd, row)),
                W::widen_lanes(pulp::Scalar, row),
            ] {
                for (column, got) in lanes.0.into_iter().enumerate() {
                    let want = row[W::place(column)].widen();
                    assert!(
                        got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(),
                        "{want}"
                    );
                }
            }
        }
    }

    #[test]
    fn widening_is_exact() {
        widens_every_value::<f16>();
        widens_every_value::<bf16>();
    }
}
