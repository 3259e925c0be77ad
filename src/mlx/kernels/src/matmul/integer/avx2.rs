//! [`Dots`] with AVX2, in which a vector of codes is two registers.

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::cast;

use super::dots::{Dots, each_step};
use super::format::{Coding, Plane, Vector};
use crate::cpu::{PANEL, from_fn};

impl Dots for pulp::x86::V3 {
    #[inline(always)]
    fn dots<C: Coding, const ROWS: usize>(
        self,
        block: &[Vector],
        tokens: [&[u32]; ROWS],
        steps: Range<usize>,
    ) -> [[i32; PANEL]; ROWS] {
        // SAFETY: `self` shows that the processor has AVX2.
        let sums = unsafe {
            if C::IS_WIDE {
                in_halves::<C, ROWS>(block, tokens, steps)
            } else {
                in_bytes::<C, ROWS>(block, tokens, steps)
            }
        };
        from_fn(|row| cast(sums[row]))
    }
}

/// Sums stay in 16 bits for as many steps as cannot overflow them.
#[inline(always)]
unsafe fn in_bytes<C: Coding, const ROWS: usize>(
    block: &[Vector],
    tokens: [&[u32]; ROWS],
    steps: Range<usize>,
) -> [[__m256i; 2]; ROWS] {
    let run = steps.len().min(1 << (i16::MAX as usize / (2 * 127 * C::TOP)).max(1).ilog2());
    // SAFETY: the caller vouches for AVX2.
    unsafe {
        let zeros = [[_mm256_setzero_si256(); 2]; ROWS];
        let (mut narrow, mut wide) = (zeros, zeros);
        each_step!(steps, |step| {
            // Taking two steps a row lets the shortest runs end before the next row needs registers.
            if step.is_multiple_of(2) {
                let columns = [
                    [unpack::<C>(block, 0, step), unpack::<C>(block, 1, step)],
                    [unpack::<C>(block, 0, step + 1), unpack::<C>(block, 1, step + 1)],
                ];
                for row in 0..ROWS {
                    for odd in 0..2 {
                        let x = _mm256_set1_epi32(tokens[row][step + odd] as i32);
                        for half in 0..2 {
                            let mut sum = _mm256_maddubs_epi16(columns[odd][half], x);
                            if !(step + odd).is_multiple_of(run) {
                                sum = _mm256_add_epi16(narrow[row][half], sum);
                            }
                            narrow[row][half] = in_order(sum);
                        }
                    }
                    if (step + 2).is_multiple_of(run) {
                        for half in 0..2 {
                            let mut sum =
                                _mm256_madd_epi16(narrow[row][half], _mm256_set1_epi16(1));
                            if step + 2 > steps.start + run {
                                sum = _mm256_add_epi32(wide[row][half], sum);
                            }
                            wide[row][half] = in_order(sum);
                        }
                    }
                }
            }
        });
        wide
    }
}

#[inline(always)]
unsafe fn in_halves<C: Coding, const ROWS: usize>(
    block: &[Vector],
    tokens: [&[u32]; ROWS],
    steps: Range<usize>,
) -> [[__m256i; 2]; ROWS] {
    // SAFETY: the caller vouches for AVX2.
    unsafe {
        let mut sums = [[_mm256_setzero_si256(); 2]; ROWS];
        each_step!(steps, |step| {
            let [left, right] = [unpack::<C>(block, 0, step), unpack::<C>(block, 1, step)];
            for odd in 0..2 {
                let low_bytes = _mm256_set1_epi16(0xff);
                let columns = match odd {
                    0 => [_mm256_and_si256(left, low_bytes), _mm256_and_si256(right, low_bytes)],
                    _ => [_mm256_srli_epi16::<8>(left), _mm256_srli_epi16::<8>(right)],
                };
                for row in 0..ROWS {
                    let x = _mm256_set1_epi32(tokens[row][2 * step + odd] as i32);
                    for half in 0..2 {
                        let mut sum = _mm256_madd_epi16(columns[half], x);
                        if step + odd > steps.start {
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
unsafe fn unpack<C: Coding>(block: &[Vector], half: usize, step: usize) -> __m256i {
    // SAFETY: the caller vouches for AVX2.
    unsafe {
        let mut codes = _mm256_setzero_si256();
        for plane in Plane::both(C::BITS) {
            if plane.width > 0 {
                let (vector, shift) = plane.place(step);
                let halves: [__m256i; 2] = cast(block[vector]);
                let moved = _mm256_srl_epi32(halves[half], _mm_cvtsi32_si128(shift as i32));
                let part = _mm256_and_si256(moved, _mm256_set1_epi32(plane.mask() as i32));
                let raised = _mm256_sll_epi32(part, _mm_cvtsi32_si128(plane.after as i32));
                codes = _mm256_or_si256(codes, raised);
            }
        }
        match C::TABLE {
            Some(table) => _mm256_shuffle_epi8(cast([table; 2]), codes),
            None => codes,
        }
    }
}

/// Hides a partial sum from the compiler, which would otherwise regroup the whole-number sums
/// into trees that do not fit the registers.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: the assembly is only a comment, and runs no instruction.
    unsafe { asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}
