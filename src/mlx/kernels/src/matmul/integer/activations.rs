//! Activations as whole numbers. Each block of each token has its own scale, so a token's codes do
//! not depend on its company, and an outlier coarsens only its own block.

use std::array::from_fn;

use super::format::BLOCK;
use crate::cpu::{Disjoint, Workers, widest};

/// Adding this rounds to a whole number and leaves it in the low bits.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// Keeps the inverse of a scale finite.
const LEAST_PEAK: f32 = 1e-30;

/// Fewer values cost more to hand to a thread than to round.
const PIECE_VALUES: usize = 8192;

pub struct Activations {
    /// In bytes, or for 8-bit weights in 16 bits, with each four in the order 0, 2, 1, 3.
    codes: Vec<u32>,
    scales: Vec<f32>,
    /// Of the rounded values in each of the weights' groups, for its bias to multiply.
    sums: Vec<f32>,
    tokens: usize,
}

/// One token of [`Activations`].
#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub codes: &'a [u32],
    pub scales: &'a [f32],
    pub sums: &'a [f32],
}

/// Words of a block's codes. A product of two full bytes leaves no room for a sum in 16 bits, so 8-bit
/// weights need 16-bit arithmetic anyway, and get the finer activations for nothing.
pub const fn words(weight_bits: usize) -> usize {
    if weight_bits == 8 { BLOCK / 2 } else { BLOCK / 4 }
}

impl Activations {
    pub fn new(x: &[f32], tokens: usize, bits: usize, group: usize, workers: &Workers) -> Self {
        let (blocks, words) = (group / BLOCK, words(bits));
        let mut codes = vec![0; x.len() / BLOCK * words];
        let (mut scales, mut sums) = (vec![0.0; x.len() / BLOCK], vec![0.0; x.len() / group]);
        let shared =
            (Disjoint::new(&mut codes), Disjoint::new(&mut scales), Disjoint::new(&mut sums));
        workers.run(x.len().div_ceil(PIECE_VALUES), |piece| {
            let groups =
                piece * PIECE_VALUES / group..x.len().min((piece + 1) * PIECE_VALUES) / group;
            let own = |each: usize| groups.start * each..groups.end * each;
            // SAFETY: each group is in one piece.
            let (codes, scales, sums) = unsafe {
                (
                    shared.0.part(own(blocks * words)),
                    shared.1.part(own(blocks)),
                    shared.2.part(own(1)),
                )
            };
            let places = codes.chunks_exact_mut(words).zip(scales).enumerate();
            widest!(|_simd| for (values, (index, (codes, scale))) in
                x[own(group)].as_chunks().0.iter().zip(places)
            {
                sums[index >> blocks.ilog2()] += round(values, codes, scale);
            });
        });
        Self { codes, scales, sums, tokens }
    }

    #[inline(always)]
    pub fn token(&self, index: usize) -> Token<'_> {
        fn part<T>(all: &[T], index: usize, parts: usize) -> &[T] {
            let length = all.len() / parts;
            &all[index * length..][..length]
        }
        Token {
            codes: part(&self.codes, index, self.tokens),
            scales: part(&self.scales, index, self.tokens),
            sums: part(&self.sums, index, self.tokens),
        }
    }
}

/// Returns the sum of the rounded values.
#[inline(always)]
fn round(values: &[f32; BLOCK], codes: &mut [u32], scale: &mut f32) -> f32 {
    let is_wide = codes.len() == words(8);
    let top = if is_wide { f32::from(i16::MAX) } else { f32::from(i8::MAX) };
    // By its bits NaN is the largest, so it reaches the scale and then every output.
    let magnitudes = values.iter().map(|value| value.abs().to_bits());
    let peak = f32::from_bits(magnitudes.fold(LEAST_PEAK.to_bits(), u32::max));
    let inverse = top / peak;
    let whole: [i32; BLOCK] = from_fn(|i| {
        (values[i] * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
    });
    if is_wide {
        let halves: [i16; BLOCK] = from_fn(|i| whole[i / 4 * 4 + [0, 2, 1, 3][i % 4]] as i16);
        codes.copy_from_slice(&bytemuck::cast::<_, [u32; BLOCK / 2]>(halves));
    } else {
        codes.copy_from_slice(&bytemuck::cast::<_, [u32; BLOCK / 4]>(whole.map(|code| code as i8)));
    }
    *scale = peak / top;
    *scale * whole.into_iter().fold(0, i32::wrapping_add) as f32
}
