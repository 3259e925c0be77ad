//! Activations quantised to integers. Each block of each token has its own scale, so a token's
//! codes do not depend on the rest of the batch, and an outlier coarsens only its own block.

use std::hint::black_box;

use pulp::Simd;

use super::format::BLOCK;
use crate::cpu::{Lanes, Workers, from_fn, vectorized, widest};

/// Adding this rounds to a whole number and leaves it in the low bits.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// Keeps the inverse of a scale finite.
const LEAST_PEAK: f32 = 1e-30;

/// Tokens in a tile. With more, the sums and the unpacked codes do not fit AVX2's registers.
pub const TILE_ROWS: usize = 4;

/// Quantised activations. A tile's tokens lie together in each block, so that a matmul reads them
/// through one pointer.
pub struct Activations {
    /// `[tile][block][token]` of [`Token`]. The tokens that fill up the last tile are zeros.
    words: Vec<u32>,
    token_words: usize,
    tile_words: usize,
}

/// One block of one token: its codes, its scale, and the sum of its codes in each of the weights'
/// groups, for their biases to multiply.
#[derive(Clone, Copy)]
pub struct Token<'a>(pub &'a [u32]);

impl<'a> Token<'a> {
    const FLOATS: usize = 3;

    pub const fn words(is_wide: bool) -> usize {
        Self::FLOATS + if is_wide { BLOCK / 2 } else { BLOCK / 4 }
    }

    /// Codes have 8 bits, or 16 if they are wide, and then with each four in the order 0, 2, 1, 3.
    #[inline(always)]
    pub fn codes(self) -> &'a [u32] {
        &self.0[Self::FLOATS..]
    }

    #[inline(always)]
    pub fn scale(self) -> f32 {
        f32::from_bits(self.0[0])
    }

    #[inline(always)]
    pub fn total(self, part: usize) -> f32 {
        f32::from_bits(self.0[1 + part])
    }
}

impl Activations {
    /// `group` is that of the weights.
    pub fn new(x: &[f32], inputs: usize, group: usize, is_wide: bool, workers: &Workers) -> Self {
        let token_words = Token::words(is_wide);
        let tile_words = inputs / BLOCK * TILE_ROWS * token_words;
        let mut words = vec![0; x.len().div_ceil(TILE_ROWS * inputs) * tile_words];
        let top: f32 = if is_wide { i16::MAX.into() } else { i8::MAX.into() };
        workers.fill_rows(&mut words, tile_words, |tile, words| {
            let rows = x[tile * TILE_ROWS * inputs..].chunks(inputs).take(TILE_ROWS);
            widest!(|simd| for (row, values) in rows.enumerate() {
                let (blocks, words) =
                    (values.as_chunks::<BLOCK>().0, &mut words[row * token_words..]);
                // In one loop, each block's rounding would wait for its own scale.
                for (values, token) in blocks.iter().zip(words.chunks_mut(TILE_ROWS * token_words))
                {
                    let peak = peak(values);
                    token[..2].copy_from_slice(&[(peak / top).to_bits(), (top / peak).to_bits()]);
                }
                for (values, token) in blocks.iter().zip(words.chunks_mut(TILE_ROWS * token_words))
                {
                    let (floats, codes) = token[..token_words].split_at_mut(Token::FLOATS);
                    let raised = round(simd, values, f32::from_bits(floats[1]));
                    let [first, second] = [total(simd, &raised[0]), total(simd, &raised[1])];
                    floats[1] = (if group < BLOCK { first } else { first + second }).to_bits();
                    floats[2] = second.to_bits();
                    // Left to merge the rounding with the packing, the compiler gives up the vectors.
                    pack(bytemuck::cast_ref(black_box(&raised)), codes);
                }
            });
        });
        Self { words, token_words, tile_words }
    }

    /// The words of a tile, from this block on.
    pub fn tile(&self, index: usize, block: usize) -> &[u32] {
        &self.words[index * self.tile_words + block * TILE_ROWS * self.token_words..]
    }
}

/// What [`Activations`] of 8 bits would lose of each value.
pub fn remainders(x: &[f32]) -> Vec<f32> {
    let mut lost = x.to_vec();
    vectorized!(|simd| for values in lost.as_chunks_mut().0 {
        let (peak, top) = (peak(values), f32::from(i8::MAX));
        let raised: [f32; BLOCK] = bytemuck::cast(round(simd, values, top / peak));
        for (value, raised) in values.iter_mut().zip(raised) {
            *value -= peak / top * (raised - ROUNDER);
        }
    });
    lost
}

#[inline(always)]
fn peak(values: &[f32; BLOCK]) -> f32 {
    // Compared as bits, NaN is the largest, so it reaches the scale and then every output.
    let mut peak = LEAST_PEAK.to_bits();
    for value in values {
        peak = peak.max(value.abs().to_bits());
    }
    f32::from_bits(peak)
}

/// The codes of each half of a block, with [`ROUNDER`] added.
#[inline(always)]
fn round(simd: impl Simd, values: &[f32; BLOCK], inverse: f32) -> [Lanes; 2] {
    let [first, second]: [Lanes; 2] = bytemuck::cast(*values);
    [
        first.scaled(simd, inverse).plus(simd, ROUNDER),
        second.scaled(simd, inverse).plus(simd, ROUNDER),
    ]
}

#[inline(always)]
fn total(simd: impl Simd, raised: &Lanes) -> f32 {
    raised.plus(simd, -ROUNDER).sum_of_whole_numbers(simd)
}

/// Keeps the low bits of each value.
#[inline(always)]
fn pack(raised: &[u32; BLOCK], words: &mut [u32]) {
    if let Ok(words) = <&mut [u32; BLOCK / 2]>::try_from(&mut *words) {
        const LOW: u64 = 0x0000_ffff_0000_ffff;
        let pairs: [[u64; 2]; BLOCK / 4] = bytemuck::cast(*raised);
        let fours: [u64; BLOCK / 4] = from_fn(|at| pairs[at][0] & LOW | (pairs[at][1] & LOW) << 16);
        *words = bytemuck::cast(fours);
    } else {
        let bytes: [u8; BLOCK] = from_fn(|at| raised[at] as u8);
        words.copy_from_slice(&bytemuck::cast::<_, [u32; BLOCK / 4]>(bytes));
    }
}
