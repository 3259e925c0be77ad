//! The second pass: attention itself. Each thread takes a piece, which is some queries that share a
//! KV head, and reads each page once for all of them.

use std::cell::RefCell;
use std::ops::Range;

use pulp::Simd;
use slabserve_core::BLOCK_TOKENS;

use super::pages::{Pages, Rows};
use super::{Inputs, Layer};
use crate::batch::PagedRow;
use crate::cpu::{
    Disjoint, Lanes, MAX_TILE_ROWS, PANEL, Prefetch, Stored, accumulate, from_fn, math, vectorized,
    widest, with_tile_rows,
};

const PIECE_QUERIES: usize = 8 * MAX_TILE_ROWS;

/// Queries of one row and one KV head, numbered by position and then by head within the group.
struct Piece<'a> {
    row: &'a PagedRow,
    kv_head: usize,
    numbers: Range<usize>,
}

struct Query {
    position: usize,
    last_visible: usize,
    head: usize,
    /// The query's highest score so far, for each slot of a block.
    highest: Lanes,
    /// The sum of the query's softmax weights, for each slot of a block.
    totals: Lanes,
}

/// What a thread keeps of the piece that it is working on.
#[derive(Default)]
struct Scratch {
    queries: Vec<Query>,
    /// `[query][query_dim]`, rotated and scaled.
    vectors: Vec<f32>,
    /// Each block's index in the sequence, and where its page lies.
    blocks: Vec<(usize, Range<usize>)>,
    /// `[block][query]`.
    scores: Vec<Lanes>,
    /// `[value_dim / PANEL][query]`.
    sums: Vec<Lanes>,
    decoded: Vec<Lanes>,
    transposed: Vec<Lanes>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

impl<P: Pages> Layer<P> {
    /// `results` is `[tokens, heads, value_dim]`.
    pub(super) fn attend(
        &self,
        rows: &[PagedRow],
        inputs: Inputs,
        slab: &[u8],
        results: &mut [f32],
    ) {
        let mut pieces = Vec::new();
        for row in rows {
            let [start, end] =
                [row.positions.start, row.positions.end].map(|it| it * self.spec.group());
            for kv_head in 0..self.spec.kv_heads {
                pieces.extend((start..end).step_by(PIECE_QUERIES).map(|first| Piece {
                    row,
                    kv_head,
                    numbers: first..end.min(first + PIECE_QUERIES),
                }));
            }
        }
        let results = Disjoint::new(results);
        self.workers.run(pieces.len(), |index| {
            // A row's longest pieces come last. Starting with them balances the threads.
            let piece = &pieces[pieces.len() - 1 - index];
            SCRATCH.with_borrow_mut(|scratch| {
                vectorized!(|_simd| self.prepare(piece, inputs, scratch));
                widest!(|simd| self.score(simd, slab, scratch));
                widest!(|simd| self.weigh(simd, slab, scratch));
                vectorized!(|_simd| self.finish(piece, scratch, &results));
            });
        });
    }

    #[inline(always)]
    fn prepare(&self, piece: &Piece, inputs: Inputs, scratch: &mut Scratch) {
        let (spec, group, count) = (&self.spec, self.spec.group(), piece.numbers.len());
        let [_, _, _, tails_at, width] = spec.columns();
        scratch.queries.clear();
        scratch.vectors.resize(count * spec.query_dim(), 0.0);
        for (number, vector) in
            piece.numbers.clone().zip(scratch.vectors.chunks_mut(spec.query_dim()))
        {
            let (position, head) = (number / group, piece.kv_head * group + number % group);
            let token = piece.row.token(position);
            let (qkv, (query, tail)) =
                (&inputs.qkv[token * width..], vector.split_at_mut(spec.head_dim));
            query.copy_from_slice(&qkv[head * query.len()..][..query.len()]);
            if let Some(norms) = &spec.head_norms {
                math::rms_norm(query, &norms.query, norms.eps);
            }
            self.rotate(query, inputs, token);
            if spec.latent.is_some() {
                tail.copy_from_slice(&qkv[tails_at + head * tail.len()..][..tail.len()]);
                self.pages.hadamard(tail);
            }
            vector.iter_mut().for_each(|element| *element *= spec.scale);
            let highest = Lanes([self.sink(head); PANEL]);
            let (last_visible, totals) = (piece.row.last_visible(position), Lanes::default());
            scratch.queries.push(Query { position, last_visible, head, highest, totals });
        }

        let positions = piece.numbers.start / group..scratch.queries[count - 1].last_visible + 1;
        let page = |index| (index, self.page(piece.row.block(index), piece.kv_head));
        scratch.blocks.clear();
        scratch.blocks.extend(self.window.blocks(&positions).map(page));
        let rows = Rows::of(spec);
        for (buffer, least) in [
            (&mut scratch.scores, scratch.blocks.len() * count),
            (&mut scratch.decoded, rows.keys.max(rows.values)),
            (&mut scratch.transposed, rows.values),
        ] {
            buffer.resize(buffer.len().max(least), Lanes::default());
        }
        scratch.sums.clear();
        scratch.sums.resize(rows.values / PANEL * count, Lanes::default());
    }

    /// Fills `scores`, with minus infinity for the keys that a query does not see.
    #[inline(always)]
    fn score<S: Simd>(&self, simd: S, slab: &[u8], scratch: &mut Scratch) {
        let Scratch { queries, vectors, blocks, scores, decoded, transposed, .. } = scratch;
        let (spec, query_dim) = (&self.spec, self.spec.query_dim());
        for (b, ((index, page), scores)) in
            blocks.iter().zip(scores.chunks_mut(queries.len())).enumerate()
        {
            let (page, next) =
                (&slab[page.clone()], &slab[blocks[(b + 1).min(blocks.len() - 1)].1.clone()]);
            scores.fill(Lanes::default());
            let keys = self.pages.keys(page, decoded);
            multiply(simd, scores, vectors, query_dim, keys, self.pages.prefetch(next, 0));
            if let Some(latent) = spec.latent {
                transpose(simd, self.pages.values(page, decoded), transposed);
                let (tails, ahead) =
                    (&vectors[spec.head_dim..], self.pages.prefetch(next, spec.head_dim));
                let keys = bytemuck::cast_slice::<_, [f32; PANEL]>(&transposed[..latent]);
                multiply(simd, scores, tails, query_dim, keys, ahead);
            }
            for (query, Lanes(scores)) in queries.iter_mut().zip(scores) {
                if let Some(cap) = spec.softcap {
                    scores.iter_mut().for_each(|score| *score = cap * (*score / cap).tanh());
                }
                let visible = self.window.slots(query.position, query.last_visible, *index);
                if visible.len() < BLOCK_TOKENS {
                    scores[..visible.start].fill(f32::NEG_INFINITY);
                    scores[visible.end..].fill(f32::NEG_INFINITY);
                }
                for (highest, &score) in query.highest.0.iter_mut().zip(&*scores) {
                    *highest = if score > *highest { score } else { *highest };
                }
            }
        }
        for query in queries {
            query.highest = Lanes([math::max(&query.highest.0); PANEL]);
        }
    }

    /// Turns scores into unnormalised softmax weights, and adds up the values by them.
    #[inline(always)]
    fn weigh<S: Simd>(&self, simd: S, slab: &[u8], scratch: &mut Scratch) {
        let Scratch { queries, blocks, scores, sums, decoded, .. } = scratch;
        let (count, end) = (queries.len(), queries[queries.len() - 1].last_visible + 1);
        for (b, ((index, page), weights)) in blocks.iter().zip(scores.chunks_mut(count)).enumerate()
        {
            for (query, Lanes(weights)) in queries.iter_mut().zip(&mut *weights) {
                for (slot, weight) in weights.iter_mut().enumerate() {
                    *weight = math::fused_exp(simd, *weight - query.highest.0[slot]);
                    query.totals.0[slot] += *weight;
                }
            }
            let next = &slab[blocks[(b + 1).min(blocks.len() - 1)].1.clone()];
            let values = self.pages.values(&slab[page.clone()], decoded);
            let filled = BLOCK_TOKENS.min(end - index * BLOCK_TOKENS);
            for (p, (sums, panel)) in
                sums.chunks_mut(count).zip(values.chunks(BLOCK_TOKENS)).enumerate()
            {
                let ahead = self.pages.prefetch(next, self.spec.head_dim + p * BLOCK_TOKENS);
                multiply(simd, sums, bytemuck::cast_slice(weights), PANEL, &panel[..filled], ahead);
            }
        }
    }

    #[inline(always)]
    fn finish(&self, piece: &Piece, scratch: &Scratch, results: &Disjoint<f32>) {
        let (spec, count) = (&self.spec, scratch.queries.len());
        for (q, Query { position, head, highest, totals, .. }) in scratch.queries.iter().enumerate()
        {
            let total = math::sum(&totals.0) + math::exp(self.sink(*head) - highest.0[0]);
            let start = (piece.row.token(*position) * spec.heads + head) * spec.value_dim();
            // SAFETY: each pair of a token and a head is in one piece.
            let result = unsafe { results.part(start..start + spec.value_dim()) };
            for (results, sums) in result.chunks_mut(PANEL).zip(scratch.sums.chunks(count)) {
                results.iter_mut().zip(sums[q].0).for_each(|(result, sum)| *result = sum / total);
            }
            self.pages.hadamard(result);
        }
    }

    fn sink(&self, head: usize) -> f32 {
        self.spec.sinks.as_ref().map_or(f32::NEG_INFINITY, |sinks| sinks[head])
    }
}

/// Adds `rows[r * stride..] · panel` to each `sums[r]`.
#[inline(always)]
fn multiply<S: Simd, W: Stored>(
    simd: S,
    sums: &mut [Lanes],
    rows: &[f32],
    stride: usize,
    panel: &[[W; PANEL]],
    ahead: Prefetch,
) {
    for (tile, sums) in sums.chunks_mut(MAX_TILE_ROWS).enumerate() {
        let rows = &rows[tile * MAX_TILE_ROWS * stride..];
        with_tile_rows!(sums.len(), |ROWS| {
            let mut held: [_; ROWS] = from_fn(|r| [sums[r]]);
            accumulate(simd, &mut held, from_fn(|r| &rows[r * stride..]), [panel], [ahead]);
            for r in 0..ROWS {
                sums[r] = held[r][0];
            }
        });
    }
}

/// Transposes a page's values into the layout of its keys.
#[inline(always)]
fn transpose<S: Simd, W: Stored>(simd: S, values: &[[W; PANEL]], keys: &mut [Lanes]) {
    for (panel, keys) in
        values.as_chunks::<BLOCK_TOKENS>().0.iter().zip(keys.as_chunks_mut::<PANEL>().0)
    {
        for (slot, row) in panel.iter().enumerate() {
            for (key, element) in keys.iter_mut().zip(W::widen_lanes(simd, row).0) {
                key.0[slot] = element;
            }
        }
    }
}
