//! The inner loop: exact dot products of a block of codes with a few tokens.

use std::array::from_fn;
use std::ops::Range;

use super::format::{Coding, Vector, levels};
use crate::cpu::PANEL;

pub trait Dots: Copy {
    /// Sums over `steps`, which are all of a block or half. Each of `tokens` has the words of one
    /// block.
    #[inline(never)]
    fn dots<C: Coding, const ROWS: usize>(
        self,
        block: &[Vector],
        tokens: [&[u32]; ROWS],
        steps: Range<usize>,
    ) -> [[i32; PANEL]; ROWS] {
        let mut sums = [[0; PANEL]; ROWS];
        for step in steps {
            let columns: [_; PANEL] = from_fn(|output| levels::<C>(block, output, step));
            for (sums, words) in sums.iter_mut().zip(tokens) {
                let x = if C::IS_WIDE {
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

/// Repeats `body` with `step` as each constant in `steps`. A loop would not be unrolled.
macro_rules! each_step {
    ($steps:ident, |$step:ident| $body:block) => {
        each_step!($steps $step $body 0 1 2 3 4 5 6 7)
    };
    ($steps:ident $step:ident $body:block $($each:literal)*) => {
        $({ let $step: usize = $each; if $steps.contains(&$step) $body })*
    };
}
pub(super) use each_step;

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::super::format::{Bytes, Fp4, Iq4, STEPS, Whole};
    use super::*;
    use crate::cpu::vectorized;

    /// `top` is a word of the codes that have the highest level.
    fn agree<C: Coding>(top: u32) {
        let mut rng = SmallRng::seed_from_u64(C::BITS as u64);
        // Start with the largest sums of each sign, which must not saturate.
        let (highest, lowest) =
            if C::IS_WIDE { (0x7fff_7fff, 0x8001_8001) } else { (0x7f7f_7f7f, 0x8181_8181) };
        let mut block = vec![[top; PANEL]; C::BITS];
        let mut tokens =
            [highest, lowest].map(|word| vec![word; if C::IS_WIDE { 2 * STEPS } else { STEPS }]);
        for _ in 0..50 {
            for steps in [0..STEPS, 0..STEPS / 2, STEPS / 2..STEPS] {
                let x = [&tokens[0][..], &tokens[1]];
                let fallback = pulp::Scalar.dots::<C, 2>(&block, x, steps.clone());
                assert_eq!(
                    vectorized!(|simd| simd.dots::<C, 2>(&block, x, steps.clone())),
                    fallback
                );
                #[cfg(target_arch = "x86_64")]
                if let Some(vnni) = super::super::vnni::Vnni::try_new() {
                    assert_eq!(vnni.run(|| vnni.dots::<C, 2>(&block, x, steps)), fallback);
                }
                #[cfg(target_arch = "aarch64")]
                if let Some(dotprod) = super::super::neon::DotProd::try_new() {
                    assert_eq!(dotprod.run(|| dotprod.dots::<C, 2>(&block, x, steps)), fallback);
                }
            }
            // Unpacked codes leave the top bits of their bytes clear.
            let mask = if C::BITS == 8 { top } else { u32::MAX };
            block.fill_with(|| rng.random::<Vector>().map(|word| word & mask));
            // Make every byte odd, so that none is -128.
            tokens
                .iter_mut()
                .for_each(|words| words.fill_with(|| rng.random::<u32>() | 0x0101_0101));
        }
    }

    #[test]
    fn vectors_and_the_fallback_give_the_same_sums() {
        agree::<Whole<2>>(u32::MAX);
        agree::<Whole<3>>(u32::MAX);
        agree::<Whole<4>>(u32::MAX);
        agree::<Whole<5>>(u32::MAX);
        agree::<Whole<6>>(u32::MAX);
        agree::<Whole<8>>(u32::MAX);
        agree::<Bytes<15>>(0x0f0f_0f0f);
        agree::<Bytes<31>>(0x1f1f_1f1f);
        agree::<Bytes<63>>(0x3f3f_3f3f);
        agree::<Fp4>(0x7777_7777);
        agree::<Iq4>(u32::MAX);
    }
}
