//! The second pass: each tile of queries that share a KV head reads that head once.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use pulp::Simd;
use slabserve_scheduler::BLOCK_TOKENS;

use super::Layer;
use crate::batch::PagedRow;
use crate::cpu::{
    Disjoint, Lanes, MAX_TILE_ROWS, PANEL, Prefetch, Stored, accumulate, math, vectorized,
    with_tile_rows,
};

const PIECE_QUERIES: usize = 8 * MAX_TILE_ROWS;

thread_local! {
    static SCORES: RefCell<Vec<Lanes>> = const { RefCell::new(Vec::new()) };
}

/// Queries of one row and one KV head, numbered by position and then by head within the group.
struct Queries<'a> {
    row: &'a PagedRow,
    kv_head: usize,
    numbers: Range<usize>,
}

impl<W: Stored> Layer<W> {
    /// Replaces each query in `heads` with its result.
    pub(super) fn attend(&self, rows: &[PagedRow], pages: &[[W; PANEL]], heads: &mut [f32]) {
        let group = self.spec.group();
        let mut pieces = Vec::new();
        for row in rows {
            for kv_head in 0..self.spec.kv_heads {
                let all = Queries {
                    row,
                    kv_head,
                    numbers: row.positions.start * group..row.positions.end * group,
                };
                pieces.extend(all.chunks(PIECE_QUERIES));
            }
        }
        let heads = Disjoint::new(heads);
        self.workers.run(pieces.len(), |piece| {
            SCORES.with_borrow_mut(|scores| {
                // The longest come last in a row; starting with them evens out the threads.
                for tile in pieces[pieces.len() - 1 - piece].chunks(MAX_TILE_ROWS) {
                    with_tile_rows!(tile.numbers.len(), |ROWS| vectorized!(|simd| {
                        self.tile::<_, ROWS>(simd, &tile, pages, &heads, scores)
                    }));
                }
            });
        });
    }

    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        tile: &Queries,
        pages: &[[W; PANEL]],
        heads: &Disjoint<f32>,
        scores: &mut Vec<Lanes>,
    ) {
        let (spec, group, head_dim) = (&self.spec, self.spec.group(), self.spec.head_dim);
        let position = |r: usize| (tile.numbers.start + r) / group;
        let head = |r: usize| tile.kv_head * group + (tile.numbers.start + r) % group;
        let vectors: [&mut [f32]; ROWS] = from_fn(|r| {
            let start = (tile.row.token(position(r)) * spec.heads + head(r)) * head_dim;
            // SAFETY: each pair of a token and a head is in one tile.
            unsafe { heads.part(start..start + head_dim) }
        });
        let first_block = spec.first_visible(position(0)) / BLOCK_TOKENS;
        let count = position(ROWS - 1) / BLOCK_TOKENS + 1 - first_block;
        let blocks = &tile.row.blocks[first_block - tile.row.first_block..][..count];
        let first_key = first_block * BLOCK_TOKENS;
        let page = |block: u32| pages[self.page(block, tile.kv_head)].split_at(head_dim);

        scores.resize(scores.len().max(ROWS * blocks.len()), Lanes::default());
        for (b, &block) in blocks.iter().enumerate() {
            let mut sums = [[Lanes::default()]; ROWS];
            let (keys, next) = (page(block).0, page(blocks[(b + 1).min(blocks.len() - 1)]).0);
            let ahead = Prefetch::share_of(next, 0, 1);
            accumulate(simd, &mut sums, from_fn(|r| &*vectors[r]), [keys], [ahead]);
            for (r, [sum]) in sums.into_iter().enumerate() {
                scores[r * blocks.len() + b] = sum;
            }
        }

        let (scores, stride) =
            (bytemuck::cast_slice_mut::<_, f32>(scores), blocks.len() * BLOCK_TOKENS);
        let mut totals = [0.0; ROWS];
        for (r, total) in totals.iter_mut().enumerate() {
            let visible = spec.first_visible(position(r)) - first_key..position(r) + 1 - first_key;
            *total = self.exponentiate(&mut scores[r * stride..][..stride], visible, head(r));
        }

        let keys = position(ROWS - 1) + 1 - first_key;
        for column in (0..head_dim).step_by(PANEL) {
            let mut sums = [[Lanes::default()]; ROWS];
            for (b, &block) in blocks.iter().enumerate() {
                let filled = BLOCK_TOKENS.min(keys - b * BLOCK_TOKENS);
                let weights = from_fn(|r| &scores[r * stride + b * BLOCK_TOKENS..]);
                let values = &page(block).1[column..column + filled];
                let next = &page(blocks[(b + 2).min(blocks.len() - 1)]).1[column..][..BLOCK_TOKENS];
                let ahead = Prefetch::share_of(next, 0, 1);
                accumulate(simd, &mut sums, weights, [values], [ahead]);
            }
            for (r, [sum]) in sums.into_iter().enumerate() {
                for (result, sum) in vectors[r][column..].iter_mut().zip(sum.0) {
                    *result = sum / totals[r];
                }
            }
        }
    }

    /// Turns one query's scores into unnormalised softmax weights, and returns their total.
    #[inline(always)]
    fn exponentiate(&self, scores: &mut [f32], visible: Range<usize>, head: usize) -> f32 {
        if let Some(cap) = self.spec.softcap {
            scores.iter_mut().for_each(|score| *score = cap * (*score / cap).tanh());
        }
        scores[..visible.start].fill(f32::NEG_INFINITY);
        scores[visible.end..].fill(f32::NEG_INFINITY);
        let sink = self.spec.sinks.as_ref().map_or(f32::NEG_INFINITY, |sinks| sinks[head]);
        let highest = math::max(scores).max(sink);
        for score in scores.iter_mut() {
            *score = math::exp(*score - highest);
        }
        math::sum(scores) + math::exp(sink - highest)
    }
}

impl<'a> Queries<'a> {
    fn chunks(&self, size: usize) -> impl Iterator<Item = Queries<'a>> + use<'a> {
        let (row, kv_head, end) = (self.row, self.kv_head, self.numbers.end);
        let starts = self.numbers.clone().step_by(size);
        starts.map(move |start| Queries { row, kv_head, numbers: start..end.min(start + size) })
    }
}
