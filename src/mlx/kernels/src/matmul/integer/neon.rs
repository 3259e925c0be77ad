//! [`Dots`] with NEON's dot products, in which a vector of codes is four registers.
//!
//! Each register's outputs take all of their steps before the next one's begin, so that few sums
//! are live at once.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::ops::Range;

use bytemuck::cast;
use pulp::aarch64::Neon;

use super::dots::{Dots, each_step};
use super::format::{Coding, Plane, Vector};
use crate::cpu::{PANEL, from_fn};

/// A token that proves that the processor has `sdot` and `udot`, as every Apple chip does.
#[derive(Clone, Copy)]
pub struct DotProd(Neon);

impl DotProd {
    pub fn try_new() -> Option<Self> {
        Neon::try_new().filter(|_| is_aarch64_feature_detected!("dotprod")).map(Self)
    }

    pub fn vectors(self) -> Neon {
        self.0
    }

    /// Runs `body` with the dot products enabled. Only what is inlined into `body` gains from it.
    #[inline(always)]
    pub fn run<Output>(self, body: impl FnOnce() -> Output) -> Output {
        #[target_feature(enable = "dotprod")]
        fn enabled<Output>(body: impl FnOnce() -> Output) -> Output {
            body()
        }
        // SAFETY: `try_new` found this feature.
        unsafe { enabled(body) }
    }
}

impl Dots for DotProd {
    #[inline(always)]
    fn dots<C: Coding, const ROWS: usize>(
        self,
        block: &[Vector],
        tokens: [&[u32]; ROWS],
        steps: Range<usize>,
    ) -> [[i32; PANEL]; ROWS] {
        let mut quarters = [[cast([0; 4]); ROWS]; 4];
        for (quarter, sums) in quarters.iter_mut().enumerate() {
            // SAFETY: `self` shows that the processor has the dot products.
            *sums = unsafe {
                if C::IS_WIDE {
                    in_halves::<C, ROWS>(block, quarter, tokens, steps.clone())
                } else {
                    in_bytes::<C, ROWS>(block, quarter, tokens, steps.clone())
                }
            };
        }
        from_fn(|row| cast(from_fn::<_, 4>(|quarter| quarters[quarter][row])))
    }
}

/// The levels are below 128, so they pass for signed bytes.
#[inline(always)]
unsafe fn in_bytes<C: Coding, const ROWS: usize>(
    block: &[Vector],
    quarter: usize,
    tokens: [&[u32]; ROWS],
    steps: Range<usize>,
) -> [int32x4_t; ROWS] {
    // SAFETY: the caller vouches for the dot products.
    unsafe {
        let mut sums = [vdupq_n_s32(0); ROWS];
        each_step!(steps, |step| {
            let levels = unpack::<C>(block, quarter, step);
            for row in 0..ROWS {
                sums[row] = sdot(sums[row], levels, register(tokens[row], step / 4), step % 4);
            }
        });
        sums
    }
}

/// No instruction takes unsigned bytes times 16 bits. So each activation is raised by 2^15, which
/// makes both of its bytes unsigned, and 2^15 times the sum of the levels is taken off again.
#[inline(always)]
unsafe fn in_halves<C: Coding, const ROWS: usize>(
    block: &[Vector],
    quarter: usize,
    tokens: [&[u32]; ROWS],
    steps: Range<usize>,
) -> [int32x4_t; ROWS] {
    /// Gives each of two steps a lane of low bytes and a lane of high ones, in the inputs' order.
    const SPLIT: [u8; 16] = [0, 4, 2, 6, 1, 5, 3, 7, 8, 12, 10, 14, 9, 13, 11, 15];
    // SAFETY: the caller vouches for the dot products.
    unsafe {
        let mut total = vdupq_n_s32(0);
        let (mut low, mut high) = ([total; ROWS], [total; ROWS]);
        each_step!(steps, |step| {
            let levels = unpack::<C>(block, quarter, step);
            total = udot(total, levels, vdupq_n_u8(1), 0);
            for row in 0..ROWS {
                let raised = veorq_u8(register(tokens[row], step / 2), cast([1u16 << 15; 8]));
                let x = vqtbl1q_u8(raised, cast(SPLIT));
                low[row] = udot(low[row], levels, x, step % 2 * 2);
                high[row] = udot(high[row], levels, x, step % 2 * 2 + 1);
            }
        });
        let raised_by = vshlq_n_s32::<15>(total);
        from_fn(|row| vaddq_s32(vshlq_n_s32::<8>(high[row]), vsubq_s32(low[row], raised_by)))
    }
}

#[inline]
#[target_feature(enable = "neon")]
fn unpack<C: Coding>(block: &[Vector], quarter: usize, step: usize) -> uint8x16_t {
    let bits_in = |plane: Plane| {
        let (vector, shift) = plane.place(step);
        // A negative count shifts to the right.
        let count = vdupq_n_s8(plane.after as i8 - shift as i8);
        let moved = vshlq_u8(register(&block[vector], quarter), count);
        vandq_u8(moved, cast([plane.mask() << plane.after; 4]))
    };
    let [low, high] = const { Plane::both(C::BITS) };
    let codes = if high.width > 0 { vorrq_u8(bits_in(low), bits_in(high)) } else { bits_in(low) };
    match C::TABLE {
        Some(table) => vqtbl1q_u8(cast(table), codes),
        None => codes,
    }
}

#[inline]
fn register(words: &[u32], index: usize) -> uint8x16_t {
    cast(words.as_chunks::<4>().0[index])
}

/// Defines a function that adds, to each lane of `sum`, the dot product of that lane's four levels
/// with one lane of `x`. Rust's own intrinsics for these instructions are not stable yet.
macro_rules! dot_product {
    ($name:ident) => {
        dot_product!($name 0 1 2 3);
    };
    ($name:ident $($lane:literal)*) => {
        #[inline]
        #[target_feature(enable = "dotprod")]
        fn $name(mut sum: int32x4_t, levels: uint8x16_t, x: uint8x16_t, lane: usize) -> int32x4_t {
            match lane {
                // SAFETY: the instruction touches only these registers.
                $($lane => unsafe {
                    asm!(
                        concat!(stringify!($name), " {:v}.4s, {:v}.16b, {:v}.4b[", $lane, "]"),
                        inout(vreg) sum, in(vreg) levels, in(vreg) x,
                        options(pure, nomem, nostack, preserves_flags),
                    )
                },)*
                _ => unreachable!("a register has four lanes"),
            }
            sum
        }
    };
}

dot_product!(sdot);
dot_product!(udot);
