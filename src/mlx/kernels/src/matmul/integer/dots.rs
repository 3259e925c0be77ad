//! The inner loop: exact dot products of a block of codes with a few tokens.

use std::array::from_fn;

use pulp::Simd;

use super::format::{STEPS, Vector, levels};
use crate::cpu::PANEL;

pub trait Dots: Simd {
    /// `block` has `2 * BITS` vectors, and each of `tokens` the words of one block.
    #[inline(always)]
    fn dots<const BITS: usize, const FP4: bool, const ROWS: usize>(
        self,
        block: &[Vector],
        tokens: [&[u32]; ROWS],
    ) -> [[i32; PANEL]; ROWS] {
        let mut sums = [[0; PANEL]; ROWS];
        for step in 0..STEPS {
            let columns: [_; PANEL] = from_fn(|output| levels(block, output, step, FP4));
            for (sums, words) in sums.iter_mut().zip(tokens) {
                let x = if BITS == 8 {
                    let [a, c, b, d]: [i16; 4] =
                        bytemuck::cast([words[2 * step], words[2 * step + 1]]);
                    [a, b, c, d]
                } else {
                    bytemuck::cast::<_, [i8; 4]>(words[step]).map(i16::from)
                };
                for (sum, four) in sums.iter_mut().zip(columns) {
                    *sum += (0..4).map(|k| i32::from(four[k]) * i32::from(x[k])).sum::<i32>();
                }
            }
        }
        sums
    }
}

impl Dots for pulp::Scalar {}

#[cfg(target_arch = "aarch64")]
impl Dots for pulp::aarch64::Neon {}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::asm;
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::super::format::{FP4_LEVELS, Plane};
    use super::*;

    impl Dots for pulp::x86::V3 {
        #[inline(always)]
        fn dots<const BITS: usize, const FP4: bool, const ROWS: usize>(
            self,
            block: &[Vector],
            tokens: [&[u32]; ROWS],
        ) -> [[i32; PANEL]; ROWS] {
            // SAFETY: `self` shows that the processor has AVX2.
            let sums = unsafe {
                if BITS == 8 {
                    in_halves(block, tokens)
                } else {
                    in_bytes::<BITS, FP4, ROWS>(block, tokens)
                }
            };
            from_fn(|row| cast(sums[row]))
        }
    }

    /// Repeats `body` with `step` as each constant under [`STEPS`]. A loop would not be unrolled.
    macro_rules! each_step {
        (|$step:ident| $body:block) => {
            each_step!($step $body 0 1 2 3 4 5 6 7)
        };
        ($step:ident $body:block $($each:literal)*) => {
            $({ let $step: usize = $each; $body })*
        };
    }

    /// Sums stay in 16 bits for as many steps as cannot overflow them.
    #[inline(always)]
    unsafe fn in_bytes<const BITS: usize, const FP4: bool, const ROWS: usize>(
        block: &[Vector],
        tokens: [&[u32]; ROWS],
    ) -> [[__m256i; 2]; ROWS] {
        let top = if FP4 { 24 } else { (1 << BITS) - 1 };
        let run = STEPS.min(1 << (i16::MAX as usize / (2 * 127 * top)).max(1).ilog2());
        // SAFETY: the caller vouches for AVX2.
        unsafe {
            let zeros = [[_mm256_setzero_si256(); 2]; ROWS];
            let (mut narrow, mut wide) = (zeros, zeros);
            each_step!(|step| {
                let left = unpack::<BITS, FP4>(&block[..BITS], step);
                let columns = [left, unpack::<BITS, FP4>(&block[BITS..], step)];
                for row in 0..ROWS {
                    let x = _mm256_set1_epi32(tokens[row][step] as i32);
                    for half in 0..2 {
                        let mut sum = _mm256_maddubs_epi16(columns[half], x);
                        if !step.is_multiple_of(run) {
                            sum = _mm256_add_epi16(narrow[row][half], sum);
                        }
                        narrow[row][half] = in_order(sum);
                        if (step + 1).is_multiple_of(run) {
                            let pairs = _mm256_madd_epi16(narrow[row][half], _mm256_set1_epi16(1));
                            wide[row][half] = _mm256_add_epi32(wide[row][half], pairs);
                        }
                    }
                }
            });
            wide
        }
    }

    #[inline(always)]
    unsafe fn in_halves<const ROWS: usize>(
        block: &[Vector],
        tokens: [&[u32]; ROWS],
    ) -> [[__m256i; 2]; ROWS] {
        // SAFETY: the caller vouches for AVX2.
        unsafe {
            let mut sums = [[_mm256_setzero_si256(); 2]; ROWS];
            each_step!(|step| {
                let [left, right]: [__m256i; 2] = [cast(block[step]), cast(block[STEPS + step])];
                for odd in 0..2 {
                    let low_bytes = _mm256_set1_epi16(0xff);
                    let columns = match odd {
                        0 => {
                            [_mm256_and_si256(left, low_bytes), _mm256_and_si256(right, low_bytes)]
                        }
                        _ => [_mm256_srli_epi16::<8>(left), _mm256_srli_epi16::<8>(right)],
                    };
                    for row in 0..ROWS {
                        let x = _mm256_set1_epi32(tokens[row][2 * step + odd] as i32);
                        for half in 0..2 {
                            let mut sum = _mm256_madd_epi16(columns[half], x);
                            if step + odd > 0 {
                                sum = _mm256_add_epi32(sums[row][half], sum);
                            }
                            sums[row][half] = in_order(sum);
                        }
                    }
                }
            });
            sums
        }
    }

    #[inline(always)]
    unsafe fn unpack<const BITS: usize, const FP4: bool>(half: &[Vector], step: usize) -> __m256i {
        // SAFETY: the caller vouches for AVX2.
        unsafe {
            let mut codes = _mm256_setzero_si256();
            for plane in Plane::both(BITS) {
                if plane.width > 0 {
                    let (vector, shift) = plane.place(step);
                    let moved =
                        _mm256_srl_epi32(cast(half[vector]), _mm_cvtsi32_si128(shift as i32));
                    let part = _mm256_and_si256(moved, _mm256_set1_epi32(plane.mask() as i32));
                    let raised = _mm256_sll_epi32(part, _mm_cvtsi32_si128(plane.after as i32));
                    codes = _mm256_or_si256(codes, raised);
                }
            }
            if FP4 { _mm256_shuffle_epi8(cast([FP4_LEVELS; 2]), codes) } else { codes }
        }
    }

    /// Hides a partial sum from the compiler, which would otherwise regroup the whole-number sums
    /// into trees that do not fit the registers.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn in_order(mut sum: __m256i) -> __m256i {
        // SAFETY: there is no instruction.
        unsafe { asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
        sum
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::super::activations::words;
    use super::*;
    use crate::cpu::vectorized;

    fn agree<const BITS: usize, const FP4: bool>() {
        let mut rng = SmallRng::seed_from_u64(BITS as u64);
        // First the largest sums of each sign, which must not saturate.
        let (highest, lowest) =
            if BITS == 8 { (0x7fff_7fff, 0x8001_8001) } else { (0x7f7f_7f7f, 0x8181_8181) };
        let mut block = vec![[if FP4 { 0x7777_7777 } else { u32::MAX }; 8]; 2 * BITS];
        let mut tokens = [highest, lowest].map(|word| vec![word; words(BITS)]);
        for _ in 0..50 {
            let x = [&tokens[0][..], &tokens[1]];
            let fallback = pulp::Scalar.dots::<BITS, FP4, 2>(&block, x);
            assert_eq!(vectorized!(|simd| simd.dots::<BITS, FP4, 2>(&block, x)), fallback);
            block.fill_with(|| rng.random());
            // Odd, so that none is -128.
            tokens
                .iter_mut()
                .for_each(|words| words.fill_with(|| rng.random::<u32>() | 0x0101_0101));
        }
    }

    #[test]
    fn vectors_and_the_fallback_give_the_same_sums() {
        agree::<2, false>();
        agree::<3, false>();
        agree::<4, false>();
        agree::<4, true>();
        agree::<5, false>();
        agree::<6, false>();
        agree::<8, false>();
    }
}
