//! [`Dots`] with AVX-512 VNNI, which multiplies and adds a whole vector of codes in one
//! instruction.

use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::cast;

use super::dots::{Dots, each_step};
use super::format::{Coding, Plane, Vector};
use crate::cpu::{PANEL, WideVectors, from_fn, wide_vectors};

/// A token that proves that the processor has these instructions.
#[derive(Clone, Copy)]
pub struct Vnni(WideVectors);

impl Vnni {
    pub fn try_new() -> Option<Self> {
        wide_vectors().filter(|_| is_x86_feature_detected!("avx512vnni")).map(Self)
    }

    pub fn vectors(self) -> WideVectors {
        self.0
    }

    /// Runs `body` with VNNI enabled. Only what is inlined into `body` gains from it.
    #[inline(always)]
    pub fn run<Output>(self, body: impl FnOnce() -> Output) -> Output {
        #[target_feature(enable = "avx512bw,avx512cd,avx512dq,avx512vl,avx512vnni")]
        fn enabled<Output>(body: impl FnOnce() -> Output) -> Output {
            body()
        }
        // SAFETY: `try_new` found these features.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn unpack<C: Coding>(self, block: &[Vector], step: usize) -> __m512i {
        // SAFETY: `self` shows that the processor has AVX-512.
        unsafe {
            let mut codes = _mm512_setzero_si512();
            for plane in Plane::both(C::BITS) {
                if plane.width > 0 {
                    let (vector, shift) = plane.place(step);
                    let moved =
                        _mm512_srl_epi32(cast(block[vector]), _mm_cvtsi32_si128(shift as i32));
                    let part = _mm512_and_si512(moved, _mm512_set1_epi32(plane.mask() as i32));
                    let raised = _mm512_sll_epi32(part, _mm_cvtsi32_si128(plane.after as i32));
                    codes = _mm512_or_si512(codes, raised);
                }
            }
            match C::TABLE {
                Some(table) => _mm512_shuffle_epi8(cast([table; 4]), codes),
                None => codes,
            }
        }
    }
}

impl Dots for Vnni {
    #[inline(always)]
    fn dots<C: Coding, const ROWS: usize>(
        self,
        block: &[Vector],
        tokens: [&[u32]; ROWS],
        steps: Range<usize>,
    ) -> [[i32; PANEL]; ROWS] {
        // SAFETY: `self` shows that the processor has AVX-512 with VNNI.
        unsafe {
            // 16-bit products take two instructions a step, and each has its own chain of sums.
            let mut sums = [[_mm512_setzero_si512(); 2]; ROWS];
            each_step!(steps, |step| {
                let codes = self.unpack::<C>(block, step);
                let halves = [
                    _mm512_and_si512(codes, _mm512_set1_epi16(0xff)),
                    _mm512_srli_epi16::<8>(codes),
                ];
                for row in 0..ROWS {
                    if C::IS_WIDE {
                        for odd in 0..2 {
                            let x = _mm512_set1_epi32(tokens[row][2 * step + odd] as i32);
                            sums[row][odd] = _mm512_dpwssd_epi32(sums[row][odd], halves[odd], x);
                        }
                    } else {
                        let x = _mm512_set1_epi32(tokens[row][step] as i32);
                        sums[row][0] = _mm512_dpbusd_epi32(sums[row][0], codes, x);
                    }
                }
            });
            for [even, odd] in &mut sums {
                *even = _mm512_add_epi32(*even, *odd);
            }
            from_fn(|row| cast(sums[row][0]))
        }
    }
}
