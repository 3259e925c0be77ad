//! How a panel's codes lie in memory.
//!
//! A block is 32 inputs of 16 outputs. Unpacked, it is eight vectors, whose 32-bit lanes hold four
//! codes of one output. Packed, several such vectors share one: a code's low bits are in one plane
//! of vectors, and any that remain are in a second.

use super::dots::each_step;
use crate::cpu::{PANEL, from_fn};
use crate::quantized::SUPER_BLOCK;

/// Inputs in a block.
pub const BLOCK: usize = 32;
/// Unpacked vectors in a block.
pub const STEPS: usize = BLOCK / 4;
/// The inputs that all tokens pass over before the next, so that their weights stay in the L1 cache.
pub const STRETCH: usize = SUPER_BLOCK;

pub type Vector = [u32; PANEL];

/// What a kernel is compiled for: how codes are packed, and the levels that they stand for. Levels
/// are whole and not negative.
pub trait Coding {
    /// The coding after [`unpack`], or this one if that would gain nothing.
    type Unpacked: Coding;

    const BITS: usize;
    /// The level of each code. Without a table, a code is its own level.
    const TABLE: Option<[u8; 16]> = None;
    /// The highest level.
    const TOP: usize = (1 << Self::BITS) - 1;
    /// With a scale of one, a weight is its level times the first, less the second.
    const STEP_AND_OFFSET: [f32; 2] = [1.0, (1 << (Self::BITS - 1)) as f32];
    /// A product of two full bytes leaves no room for a sum in 16 bits, so such levels need 16-bit
    /// arithmetic anyway, and get 16-bit activations for nothing.
    const IS_WIDE: bool = Self::TOP > 127;
    /// The prefetches for each block. One more than its cache lines leaves room for its factors.
    const PREFETCHES: usize = Self::BITS + 1;
}

pub struct Whole<const BITS: usize>;

macro_rules! whole {
    ($($bits:literal => $unpacked:ty),*) => {
        $(impl Coding for Whole<$bits> {
            type Unpacked = $unpacked;

            const BITS: usize = $bits;
        })*
    };
}

whole!(2 => Bytes<15>, 3 => Bytes<15>, 4 => Bytes<15>, 5 => Bytes<31>, 6 => Bytes<63>, 8 => Self);

/// A byte for each code, of which none is above `TOP`.
pub struct Bytes<const TOP: usize>;

impl<const TOP: usize> Coding for Bytes<TOP> {
    type Unpacked = Self;

    const BITS: usize = 8;
    const TOP: usize = TOP;
    /// At least three tiles share the prefetching.
    const PREFETCHES: usize = 3;
}

pub struct Fp4;

impl Coding for Fp4 {
    type Unpacked = Self;

    const BITS: usize = 4;
    const TABLE: Option<[u8; 16]> =
        Some([12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0]);
    const TOP: usize = 24;
    const STEP_AND_OFFSET: [f32; 2] = [0.5, 6.0];
}

pub struct Iq4;

impl Coding for Iq4 {
    type Unpacked = Self;

    const BITS: usize = 4;
    const TABLE: Option<[u8; 16]> =
        Some([0, 23, 44, 62, 78, 92, 105, 117, 128, 140, 152, 165, 180, 196, 216, 240]);
    const TOP: usize = 240;
    const STEP_AND_OFFSET: [f32; 2] = [1.0, 127.0];
}

/// The bits of a code that are in one plane.
#[derive(Clone, Copy)]
pub struct Plane {
    pub width: usize,
    /// How many bits of the code, and so how many vectors, come before.
    pub after: usize,
}

impl Plane {
    /// The two planes of a code with this many bits. The second may have zero width.
    #[inline(always)]
    pub const fn both(bits: usize) -> [Self; 2] {
        let low = 1 << bits.ilog2();
        [Self { width: low, after: 0 }, Self { width: bits - low, after: low }]
    }

    /// Which packed vector has this step's codes, and at which bit of each byte.
    #[inline(always)]
    pub fn place(self, step: usize) -> (usize, usize) {
        (self.after + step * self.width / 8, step * self.width % 8)
    }

    #[inline(always)]
    pub fn mask(self) -> u32 {
        0x0101_0101 * ((1 << self.width) - 1)
    }
}

/// Adds one output's codes to a run of blocks, which start as zeros.
pub fn pack<C: Coding>(blocks: &mut [Vector], output: usize, codes: &[[u8; BLOCK]]) {
    for (block, codes) in blocks.chunks_exact_mut(C::BITS).zip(codes) {
        for plane in Plane::both(C::BITS).into_iter().filter(|plane| plane.width > 0) {
            for (step, &four) in codes.as_chunks().0.iter().enumerate() {
                let (vector, shift) = plane.place(step);
                let part = u32::from_le_bytes(four) >> plane.after & plane.mask();
                block[vector][output] |= part << shift;
            }
        }
    }
}

/// Gives each code of a run of blocks a byte of its own.
#[inline(always)]
pub fn unpack<C: Coding>(blocks: &[Vector], into: &mut [Vector]) {
    for (block, into) in blocks.chunks_exact(C::BITS).zip(into.as_chunks_mut::<STEPS>().0) {
        let steps = 0..STEPS;
        each_step!(steps, |step| {
            into[step] = from_fn(|output| codes::<C>(block, output, step))
        });
    }
}

/// Four codes of one output, a byte each.
#[inline(always)]
fn codes<C: Coding>(block: &[Vector], output: usize, step: usize) -> u32 {
    let mut four = 0;
    for plane in Plane::both(C::BITS) {
        if plane.width > 0 {
            let (vector, shift) = plane.place(step);
            four |= (block[vector][output] >> shift & plane.mask()) << plane.after;
        }
    }
    four
}

/// Four codes of one output, as the whole numbers that the scale multiplies.
#[inline(always)]
pub fn levels<C: Coding>(block: &[Vector], output: usize, step: usize) -> [u8; 4] {
    let level = |code| C::TABLE.map_or(code, |table| table[usize::from(code & 15)]);
    codes::<C>(block, output, step).to_le_bytes().map(level)
}
