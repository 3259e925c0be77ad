//! The inner loop: exact dot products of a block of codes with a few tokens.

use std::array::from_fn;

use super::format::{STEPS, Vector, levels};
use crate::cpu::PANEL;

pub trait Dots: Copy {
    /// `block` has `BITS` vectors, and each of `tokens` the words of one block.
    #[inline(never)]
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

/// Repeats `body` with `step` as each constant under [`STEPS`]. A loop would not be unrolled.
#[cfg(target_arch = "x86_64")]
macro_rules! each_step {
    (|$step:ident| $body:block) => {
        each_step!($step $body 0 1 2 3 4 5 6 7)
    };
    ($step:ident $body:block $($each:literal)*) => {
        $({ let $step: usize = $each; $body })*
    };
}
#[cfg(target_arch = "x86_64")]
pub(super) use each_step;

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::super::activations::words;
    use super::*;
    use crate::cpu::vectorized;

    fn agree<const BITS: usize, const FP4: bool>() {
        let mut rng = SmallRng::seed_from_u64(BITS as u64);
        // Start with the largest sums of each sign, which must not saturate.
        let (highest, lowest) =
            if BITS == 8 { (0x7fff_7fff, 0x8001_8001) } else { (0x7f7f_7f7f, 0x8181_8181) };
        let mut block = vec![[if FP4 { 0x7777_7777 } else { u32::MAX }; PANEL]; BITS];
        let mut tokens = [highest, lowest].map(|word| vec![word; words(BITS)]);
        for _ in 0..50 {
            let x = [&tokens[0][..], &tokens[1]];
            let fallback = pulp::Scalar.dots::<BITS, FP4, 2>(&block, x);
            assert_eq!(vectorized!(|simd| simd.dots::<BITS, FP4, 2>(&block, x)), fallback);
            #[cfg(target_arch = "x86_64")]
            if let Some(vnni) = super::super::vnni::Vnni::try_new() {
                assert_eq!(vnni.run(|| vnni.dots::<BITS, FP4, 2>(&block, x)), fallback);
            }
            block.fill_with(|| rng.random());
            // Make every byte odd, so that none is -128.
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
