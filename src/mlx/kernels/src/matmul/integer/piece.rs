//! One thread's part of a matmul. It takes a few panels at a time, and passes all of its tokens
//! over a stretch of them before the next.

use std::cell::RefCell;
use std::ops::Range;

use super::activations::{Activations, TILE_ROWS};
use super::format::{BLOCK, STEPS, STRETCH};
use super::tile::{Ahead, Factors, Sums, Tile};
use super::{CodePanels, Stretch};
use crate::cpu::{Lanes, PANEL, vectorized};
use crate::matmul::cpu::{Outputs, STREAMS, Streams};

/// How far ahead of its reads a lone tile prefetches.
const PREFETCH_BYTES: usize = 1024;

/// With fewer tiles, unpacking the codes for all of them costs more than it saves. The first is for
/// codes in one plane, and the second for those in two.
const UNPACK_FROM_TILES: [usize; 2] = [8, 3];

const UNPACKED_VECTORS: usize = STRETCH / BLOCK * STEPS;

pub struct Piece<'a> {
    pub matrix: &'a CodePanels,
    pub x: &'a Activations,
    pub y: &'a Outputs<'a>,
    /// They start a tile.
    pub tokens: Range<usize>,
}

#[derive(Default)]
struct Scratch {
    factors: [Factors; STREAMS],
    /// Vectors of codes, in a type that is aligned.
    unpacked: Vec<Lanes>,
    sums: Vec<[Sums; TILE_ROWS]>,
}

thread_local! {
    static SCRATCH: RefCell<Box<Scratch>> = RefCell::default();
}

impl Piece<'_> {
    pub fn run(&self, panels: Range<usize>) {
        SCRATCH.with_borrow_mut(|scratch| {
            let tiles = self.tokens.len().div_ceil(TILE_ROWS);
            scratch.sums.resize(tiles.max(scratch.sums.len()), Default::default());
            scratch.unpacked.resize(STREAMS * UNPACKED_VECTORS, Lanes::default());
            for streams in Streams::over(panels) {
                for stretch in &self.matrix.stretches {
                    self.add_stretch(streams, stretch, scratch);
                }
            }
        });
    }

    fn add_stretch(&self, streams: Streams, stretch: &Stretch, scratch: &mut Scratch) {
        let (matrix, Scratch { factors, unpacked, sums }) = (self.matrix, scratch);
        let (tiles, blocks) = (self.tokens.len().div_ceil(TILE_ROWS), stretch.inputs.len() / BLOCK);
        let (kernels, per_panel) = (&matrix.kernels, streams.stride * matrix.panel_bytes);
        let stored = matrix.open(streams, stretch, factors);
        let packed = (bytemuck::cast_slice(stored), per_panel / size_of::<u32>());
        let least_tiles = UNPACK_FROM_TILES[usize::from(!kernels.bits.is_power_of_two())];
        let (add_tile, codes) = match kernels.unpack {
            Some(unpack) if tiles >= least_tiles => {
                let rooms = unpacked.chunks_mut(UNPACKED_VECTORS).take(streams.count);
                for (index, room) in rooms.enumerate() {
                    let vectors = &packed.0[index * packed.1..].as_chunks().0;
                    unpack(&vectors[..blocks * kernels.bits], bytemuck::cast_slice_mut(room));
                }
                let unpacked = (bytemuck::cast_slice(unpacked), UNPACKED_VECTORS * PANEL);
                (kernels.add_unpacked_tile, unpacked)
            }
            _ => (kernels.add_tile, packed),
        };

        // Several tiles leave time to prefetch a whole stretch ahead, a share in each.
        let lead = if tiles == 1 { PREFETCH_BYTES } else { matrix.stretches[0].bytes.len() };
        let per_block = stretch.bytes.len().div_ceil(tiles * blocks);
        let ahead = Ahead { start: stored.as_ptr().wrapping_add(lead), per_panel, per_block };
        let (factors, to_group) =
            (&factors[..streams.count], (matrix.group / BLOCK).max(1).ilog2());
        let mut tile = Tile { x: &[], factors, codes, blocks, to_group, ahead };

        let [is_first, is_last] = [stretch.inputs.start == 0, stretch.inputs.end == matrix.inputs];
        for (first, sums) in self.tokens.clone().step_by(TILE_ROWS).zip(sums) {
            let tokens = first..self.tokens.end.min(first + TILE_ROWS);
            if is_first {
                self.start(streams, &mut sums[..tokens.len()]);
            }
            if is_last {
                for token in tokens.clone() {
                    streams.panels().for_each(|panel| self.y.prefetch(token, panel));
                }
            }
            tile.x = self.x.tile(first / TILE_ROWS, stretch.inputs.start / BLOCK);
            // Three tokens take a whole tile, whose last row is zeros.
            let few = &mut sums[..tokens.len()];
            if let Some(one) = few.as_mut_array() {
                (kernels.add_token)(&Tile { codes: packed, ..tile }, one);
            } else if let Some(two) = few.as_mut_array() {
                (kernels.add_pair)(&Tile { codes: packed, ..tile }, two);
            } else {
                add_tile(&tile, sums);
            }
            if is_last {
                self.store(streams, tokens, sums);
            }
            tile.ahead.start = tile.ahead.start.wrapping_add(blocks * per_block);
        }
    }

    fn start(&self, streams: Streams, sums: &mut [Sums]) {
        vectorized!(|_simd| for (index, panel) in streams.panels().enumerate() {
            sums.iter_mut().for_each(|sums| sums[index] = self.matrix.bias[panel]);
        });
    }

    fn store(&self, streams: Streams, tokens: Range<usize>, sums: &[Sums]) {
        vectorized!(|_simd| for (token, sums) in tokens.zip(sums) {
            for (panel, &sums) in streams.panels().zip(sums) {
                // SAFETY: `multiply` gives each pair of a token and a panel to one piece.
                unsafe { self.y.store(token, panel, &[sums]) };
            }
        });
    }
}
