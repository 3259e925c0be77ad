//! Multiplies a tile of tokens by one stretch of a few panels. These are the only functions that
//! are compiled for each coding.

use pulp::Simd;

use super::activations::{TILE_ROWS, Token};
use super::dots::Dots;
use super::format::{BLOCK, Coding, STEPS, STRETCH, Vector, levels, pack, unpack};
use crate::cpu::{CACHE_LINE, Lanes, PANEL, from_fn, prefetch, vectorized, widest};
use crate::matmul::cpu::STREAMS;
use crate::matmul::factors::Widened;

/// A token's sums, for each panel.
pub type Sums = [Lanes; STREAMS];

/// The factors of one panel's stretch. A group is at least half a block.
pub type Factors = [Widened; 2 * STRETCH / BLOCK];

/// What one call multiplies, and what it prefetches meanwhile.
#[derive(Clone, Copy)]
pub struct Tile<'a> {
    /// The activations, from the first token's first block on.
    pub x: &'a [u32],
    /// One for each panel.
    pub factors: &'a [Factors],
    /// The codes, from the first panel's first block on, and the distance to the next panel's.
    pub codes: (&'a [u32], usize),
    pub blocks: usize,
    /// Shifts the number of a block, or of half a block, to that of its group.
    pub to_group: u32,
    pub ahead: Ahead,
}

/// The memory to prefetch, and how far it moves on with each panel and each block.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub start: *const u8,
    pub per_panel: usize,
    pub per_block: usize,
}

type Add<const ROWS: usize> = fn(&Tile, &mut [Sums; ROWS]);
type Unpack = fn(&[Vector], &mut [Vector]);

/// The functions of one coding.
pub struct Kernels {
    pub bits: usize,
    pub is_wide: bool,
    pub step_and_offset: [f32; 2],
    pub pack: fn(&mut [Vector], usize, &[[u8; BLOCK]]),
    pub levels: fn(&[Vector], usize, usize) -> [u8; 4],
    pub add_token: Add<1>,
    pub add_pair: Add<2>,
    pub add_tile: Add<TILE_ROWS>,
    /// Spreads codes out to a byte each, if that spares each tile some work.
    pub unpack: Option<Unpack>,
    pub add_unpacked_tile: Add<TILE_ROWS>,
}

impl Kernels {
    /// `PARTS` is 2 if a block has two groups, and otherwise 1.
    pub fn of<C: Coding, const PARTS: usize>() -> Self {
        let unpack: Unpack = |blocks, into| widest!(|_simd| unpack::<C>(blocks, into));
        Self {
            bits: C::BITS,
            is_wide: C::IS_WIDE,
            step_and_offset: C::STEP_AND_OFFSET,
            pack: pack::<C>,
            levels: levels::<C>,
            add_token: dispatch::<C, PARTS, 1>,
            add_pair: dispatch::<C, PARTS, 2>,
            add_tile: dispatch::<C, PARTS, TILE_ROWS>,
            unpack: (C::Unpacked::BITS > C::BITS).then_some(unpack),
            add_unpacked_tile: dispatch::<C::Unpacked, PARTS, TILE_ROWS>,
        }
    }
}

fn dispatch<C: Coding, const PARTS: usize, const ROWS: usize>(
    tile: &Tile,
    sums: &mut [Sums; ROWS],
) {
    #[cfg(target_arch = "x86_64")]
    if let Some(vnni) = super::vnni::Vnni::try_new() {
        return vnni.run(
            #[inline(always)]
            || add::<C, PARTS, ROWS>(vnni.vectors(), vnni, tile, sums),
        );
    }
    #[cfg(target_arch = "aarch64")]
    if let Some(dotprod) = super::neon::DotProd::try_new() {
        return dotprod.run(
            #[inline(always)]
            || add::<C, PARTS, ROWS>(dotprod.vectors(), dotprod, tile, sums),
        );
    }
    vectorized!(|simd| add::<C, PARTS, ROWS>(simd, simd, tile, sums));
}

#[inline(always)]
fn add<C: Coding, const PARTS: usize, const ROWS: usize>(
    simd: impl Simd,
    integers: impl Dots,
    &Tile { x, factors, codes: (codes, stride), blocks, to_group, mut ahead }: &Tile,
    sums: &mut [Sums; ROWS],
) {
    let words = Token::words(C::IS_WIDE);
    for at in 0..blocks.min(STRETCH / BLOCK) {
        let x = &x[at * TILE_ROWS * words..][..ROWS * words];
        let tokens: [_; ROWS] = from_fn(|row| Token(&x[row * words..][..words]));
        for (index, factors) in factors[..factors.len().min(STREAMS)].iter().enumerate() {
            for line in 0..C::PREFETCHES {
                prefetch(ahead.start.wrapping_add(index * ahead.per_panel + line * CACHE_LINE));
            }
            let first = index * stride + at * C::BITS * PANEL;
            let block = codes[first..first + C::BITS * PANEL].as_chunks().0;
            let mut terms = [Lanes::default(); ROWS];
            // A loop over the parts would not be unrolled.
            macro_rules! add_part {
                ($part:literal) => {
                    let [scales, biases] = &factors[(at * PARTS + $part) >> to_group];
                    let steps = $part * STEPS / PARTS..($part + 1) * STEPS / PARTS;
                    let x = from_fn(|row| tokens[row].codes());
                    let dots = integers.dots::<C, ROWS>(block, x, steps);
                    for row in 0..ROWS {
                        let total = tokens[row].total($part);
                        if $part == 0 {
                            terms[row] = biases.scaled(simd, total);
                        } else {
                            terms[row].add_scaled(simd, total, biases);
                        }
                        let dots = Lanes(from_fn::<_, PANEL>(|lane| dots[row][lane] as f32));
                        terms[row].add_product(simd, scales, &dots);
                    }
                };
            }
            add_part!(0);
            if PARTS == 2 {
                add_part!(1);
            }
            for row in 0..ROWS {
                sums[row][index].add_scaled(simd, tokens[row].scale(), &terms[row]);
            }
        }
        ahead.start = ahead.start.wrapping_add(ahead.per_block);
    }
}
