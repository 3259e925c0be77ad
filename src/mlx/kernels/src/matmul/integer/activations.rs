//! Activations quantised to integers. Each block of each token has its own scale, so a token's
//! codes do not depend on the rest of the batch, and an outlier coarsens only its own block.

use super::format::BLOCK;
use crate::cpu::{Disjoint, Workers, from_fn, vectorized, widest};

/// Adding this rounds to a whole number and leaves it in the low bits.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// Keeps the inverse of a scale finite.
const LEAST_PEAK: f32 = 1e-30;

/// Tokens in a tile. With more, the sums and the unpacked codes do not fit AVX2's registers.
pub const TILE_ROWS: usize = 4;

/// Quantised activations. A tile's tokens lie together in each block, so that a matmul reads them
/// through one pointer.
pub struct Activations {
    /// `[tile][block][token][word]`. Codes have 8 bits, or 16 if they are wide, and then with each
    /// four in the order 0, 2, 1, 3.
    codes: Vec<u32>,
    scales: Vec<[f32; TILE_ROWS]>,
    /// The sum of the rounded values in each of the weights' groups, for its bias to multiply.
    sums: Vec<[f32; TILE_ROWS]>,
    /// The lengths of `codes`, `scales` and `sums` for one tile.
    lengths: [usize; 3],
}

/// One tile of [`Activations`].
#[derive(Clone, Copy)]
pub struct Tile<'a> {
    pub codes: &'a [u32],
    pub scales: &'a [[f32; TILE_ROWS]],
    pub sums: &'a [[f32; TILE_ROWS]],
}

impl Activations {
    /// `group` is that of the weights, and `words` is the size of a block's codes.
    pub fn new(x: &[f32], inputs: usize, group: usize, words: usize, workers: &Workers) -> Self {
        let to_group = group.ilog2();
        let (tiles, blocks) = (x.len().div_ceil(TILE_ROWS * inputs), inputs / BLOCK);
        let lengths = [blocks * TILE_ROWS * words, blocks, inputs / group];
        let mut codes = vec![0; tiles * lengths[0]];
        let [mut scales, mut sums] = [1, 2].map(|it| vec![[0.0; TILE_ROWS]; tiles * lengths[it]]);
        let shared =
            (Disjoint::new(&mut codes), Disjoint::new(&mut scales), Disjoint::new(&mut sums));
        workers.run(tiles, |tile| {
            let [codes, scales, sums] = lengths.map(|length| tile * length..(tile + 1) * length);
            // SAFETY: each tile is one piece.
            let (codes, scales, sums) =
                unsafe { (shared.0.part(codes), shared.1.part(scales), shared.2.part(sums)) };
            let rows = x[tile * TILE_ROWS * inputs..].chunks(inputs).take(TILE_ROWS);
            widest!(|_simd| for (row, values) in rows.enumerate() {
                for (block, values) in values.as_chunks().0.iter().enumerate() {
                    let (scale, whole) = round(values, top(words));
                    pack(whole, &mut codes[(block * TILE_ROWS + row) * words..][..words]);
                    scales[block][row] = scale;
                    let sum =
                        |whole: &[i32]| whole.iter().copied().fold(0, i32::wrapping_add) as f32;
                    if group < BLOCK {
                        sums[2 * block][row] = scale * sum(&whole[..BLOCK / 2]);
                        sums[2 * block + 1][row] = scale * sum(&whole[BLOCK / 2..]);
                    } else {
                        sums[(block * BLOCK) >> to_group][row] += scale * sum(&whole);
                    }
                }
            });
        });
        Self { codes, scales, sums, lengths }
    }

    #[inline(always)]
    pub fn tile(&self, index: usize) -> Tile<'_> {
        let [codes, scales, sums] = self.lengths;
        Tile {
            codes: &self.codes[index * codes..][..codes],
            scales: &self.scales[index * scales..][..scales],
            sums: &self.sums[index * sums..][..sums],
        }
    }
}

/// What [`Activations`] would lose of each value.
pub fn remainders(x: &[f32], words: usize) -> Vec<f32> {
    let mut lost = x.to_vec();
    vectorized!(|_simd| for values in lost.as_chunks_mut().0 {
        let (scale, whole) = round(values, top(words));
        values.iter_mut().zip(whole).for_each(|(value, code)| *value -= scale * code as f32);
    });
    lost
}

/// The largest code.
#[inline(always)]
fn top(words: usize) -> f32 {
    if words == BLOCK / 2 { i16::MAX.into() } else { i8::MAX.into() }
}

/// A scale, and the whole numbers that it multiplies.
#[inline(always)]
fn round(values: &[f32; BLOCK], top: f32) -> (f32, [i32; BLOCK]) {
    // Compared as bits, NaN is the largest, so it reaches the scale and then every output.
    let mut peak = LEAST_PEAK.to_bits();
    for value in values {
        peak = peak.max(value.abs().to_bits());
    }
    let (inverse, mut whole) = (top / f32::from_bits(peak), [0; BLOCK]);
    for (whole, value) in whole.iter_mut().zip(values) {
        *whole = (value * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    }
    (f32::from_bits(peak) / top, whole)
}

#[inline(always)]
fn pack(whole: [i32; BLOCK], words: &mut [u32]) {
    if let Ok(words) = <&mut [u32; BLOCK / 2]>::try_from(&mut *words) {
        let fours: [u64; BLOCK / 4] =
            bytemuck::cast::<[i16; BLOCK], _>(from_fn(|i| whole[i] as i16));
        *words = bytemuck::cast::<[u64; BLOCK / 4], _>(from_fn(|i| {
            let differing = (fours[i] ^ fours[i] >> 16) & 0xffff_0000;
            fours[i] ^ differing ^ differing << 16
        }));
    } else {
        let bytes: &mut [i8] = &mut bytemuck::cast_slice_mut(words)[..BLOCK];
        for (byte, whole) in bytes.iter_mut().zip(whole) {
            *byte = whole as i8;
        }
    }
}
