//! An online softmax over stretches of keys, which a few dozen queries read while they
//! are in cache.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use mlx_rs::{Array, Dtype};
use pulp::Simd;

use super::{BiasTable, EncoderKernel, EncoderSpec, Prepared, Run, all_queries, pieces};
use crate::cpu::{
    Disjoint, Lanes, MAX_TILE_ROWS, PANEL, Prefetch, Workers, accumulate, from_fn, math, node,
    vectorized, widest,
};
use crate::tensor::dims;

const ROWS: usize = MAX_TILE_ROWS;
const PIECE_QUERIES: usize = 8 * ROWS;
/// A stretch is counted from a run's first key, which may lie anywhere in a panel.
const STRETCH_KEYS: usize = 256;
const STRETCH_PANELS: usize = STRETCH_KEYS / PANEL + 1;

/// This floor is finite, so that a stretch of hidden keys gives no NaN.
const LOWEST_SCORE: f32 = -1e30;

pub(super) struct Tiled {
    pub spec: EncoderSpec,
    pub bias: Option<BiasTable>,
    pub workers: Arc<Workers>,
}

/// One head has its queries by token, its keys in panels of tokens, and its values in panels of
/// columns. Both sides are padded to whole panels.
#[derive(Clone, Copy)]
struct Layout {
    spec: EncoderSpec,
    tokens: usize,
    columns: usize,
}

impl Layout {
    fn new(spec: EncoderSpec, tokens: usize) -> Self {
        Self {
            spec,
            tokens: tokens.next_multiple_of(PANEL),
            columns: spec.head_dim.next_multiple_of(PANEL),
        }
    }

    fn part_len(self) -> usize {
        self.tokens * self.columns
    }

    /// Where the heads lie in a buffer that has a panel to spare, for aligning them.
    fn heads_in(self, buffer: &[f32]) -> Range<usize> {
        let start = buffer.as_ptr().align_offset(size_of::<Lanes>());
        start..start + self.spec.heads * 3 * self.part_len()
    }
}

impl EncoderKernel for Tiled {
    fn prepare(&self, qkv: &Array, rotations: Option<&Array>) -> Result<Array> {
        let (layout, workers) = (Layout::new(self.spec, qkv.dim(0) as usize), self.workers.clone());
        let shape = dims([self.spec.heads * 3 * layout.part_len() / PANEL + 1, PANEL]);
        // Without RoPE, nothing is read of the second input.
        let rotations = rotations.unwrap_or(qkv);
        let [prepared] =
            node([qkv, rotations], [(&shape, Dtype::Float32)], move |[qkv, rotations], [all]| {
                let (qkv, rotations, all) = (qkv.read(), rotations.read(), all.write::<f32>());
                let heads = layout.heads_in(all);
                let heads = Disjoint::new(&mut all[heads]);
                workers.run(layout.tokens / PANEL, |panel| {
                    vectorized!(|_simd| layout.fill_panel(panel, qkv, rotations, &heads))
                });
            })?;
        Ok(prepared)
    }

    fn attend(&self, prepared: &Prepared, runs: &[Run]) -> Result<Array> {
        let (layout, workers) = (Layout::new(self.spec, prepared.tokens), self.workers.clone());
        let (queries, pieces) =
            (all_queries(runs), pieces(runs, PIECE_QUERIES, self.bias.as_ref()));
        let bias = self.bias.clone();
        let shape = dims([queries.len(), self.spec.width()]);
        let [results] =
            node([&prepared.array], [(&shape, Dtype::Float32)], move |[all], [results]| {
                let (all, results) = (all.read::<f32>(), Disjoint::new(results.write::<f32>()));
                let (all, EncoderSpec { heads, head_dim, .. }) =
                    (&all[layout.heads_in(all)], layout.spec);
                workers.run(heads * pieces.len(), |index| {
                    let (head, piece) = (index / pieces.len(), &pieces[index % pieces.len()]);
                    let parts = &all[head * 3 * layout.part_len()..][..3 * layout.part_len()];
                    let bias = bias.as_ref().map(|bias| bias.of_head(head));
                    let attended = widest!(|simd| layout.attend(simd, parts, piece, bias));
                    for (query, row) in
                        piece.queries.clone().zip(cast_slice(&attended).chunks(layout.columns))
                    {
                        let start = ((query - queries.start) * heads + head) * head_dim;
                        // SAFETY: each pair of a query and a head is in one piece.
                        unsafe { results.part(start..start + head_dim) }
                            .copy_from_slice(&row[..head_dim]);
                    }
                });
            })?;
        Ok(results)
    }
}

impl Layout {
    /// Fills every head's part for one panel of tokens, so that `qkv` is read in order.
    #[inline(always)]
    fn fill_panel(self, panel: usize, qkv: &[f32], rotations: &[f32], all: &Disjoint<f32>) {
        let EncoderSpec { heads, head_dim, frequencies, .. } = self.spec;
        let (first, width) = (panel * PANEL, self.spec.width());
        let (mut padded, zeros) = (vec![0.0; self.columns], vec![0.0; head_dim]);
        for token in first..first + PANEL {
            let row = qkv.get(token * 3 * width..(token + 1) * 3 * width);
            let rotation =
                row.map_or(&[][..], |_| &rotations[token * 2 * frequencies..][..2 * frequencies]);
            for (part, head) in (0..3).flat_map(|part| (0..heads).map(move |head| (part, head))) {
                let raw = row
                    .map_or(&zeros[..], |row| &row[part * width + head * head_dim..][..head_dim]);
                let mut vector = raw;
                if head_dim < self.columns || part < 2 && frequencies > 0 {
                    padded[..head_dim].copy_from_slice(raw);
                    math::rotate(&mut padded, if part < 2 { rotation } else { &[] });
                    vector = &padded;
                }
                let place = |start: usize, len: usize| {
                    let start = (head * 3 + part) * self.part_len() + start;
                    // SAFETY: each of the places below belongs to the tokens of this panel.
                    unsafe { all.part(start..start + len) }.as_chunks_mut::<PANEL>().0
                };
                let panels = vector.as_chunks::<PANEL>().0;
                match part {
                    0 => {
                        let scale = self.spec.scale();
                        for (query, raw) in
                            place(token * self.columns, self.columns).iter_mut().zip(panels)
                        {
                            *query = from_fn(|lane| raw[lane] * scale);
                        }
                    }
                    1 => {
                        let keys = place(first * self.columns, PANEL * self.columns);
                        keys.iter_mut()
                            .zip(vector)
                            .for_each(|(keys, &raw)| keys[token % PANEL] = raw);
                    }
                    _ => {
                        for (column, raw) in panels.iter().enumerate() {
                            place((column * self.tokens + token) * PANEL, PANEL)[0] = *raw;
                        }
                    }
                }
            }
        }
    }

    /// Returns a row of `columns` for each query. The last tile is filled up by repeating
    /// the last query.
    #[inline(always)]
    fn attend<S: Simd>(
        self,
        simd: S,
        parts: &[f32],
        Run { queries: own, keys: seen }: &Run,
        bias: Option<&[f32]>,
    ) -> Vec<Lanes> {
        let (queries, rest) = parts.split_at(self.part_len());
        let (keys, values) = cast_slice::<_, [f32; PANEL]>(rest).split_at(self.part_len() / PANEL);
        let (rows, across) = (own.len().next_multiple_of(ROWS), self.columns / PANEL);
        let query = |row: usize| &queries[(own.start + row).min(own.end - 1) * self.columns..];
        let mut scores = [[Lanes::default(); STRETCH_PANELS]; ROWS];
        let mut sums = vec![Lanes::default(); rows * across];
        let (mut highest, mut totals) = ([LOWEST_SCORE; PIECE_QUERIES], [0.0; PIECE_QUERIES]);

        for first_key in seen.clone().step_by(STRETCH_KEYS) {
            let first = first_key / PANEL * PANEL;
            let visible = first_key - first..seen.end.min(first_key + STRETCH_KEYS) - first;
            let keys = &keys[first / PANEL * self.columns..];
            for tile in (0..rows).step_by(ROWS) {
                let queries = from_fn(|r| query(tile + r));
                for index in 0..visible.end.div_ceil(PANEL) {
                    let panel = &keys[index * self.columns..][..self.spec.head_dim];
                    let mut products = [[Lanes::default()]; ROWS];
                    accumulate(simd, &mut products, queries, [panel], [Prefetch::ahead_in(panel)]);
                    (0..ROWS).for_each(|r| scores[r][index] = products[r][0]);
                }
                for (row, scores) in (tile..).zip(&mut scores) {
                    let scores = &mut cast_slice_mut::<_, f32>(scores)[visible.start..];
                    if let Some(bias) = bias {
                        let distance = first_key as isize - (own.start + row) as isize;
                        add_bias(&mut scores[..visible.len()], bias, distance);
                    }
                    let (shrink, total) = weigh(simd, scores, visible.len(), &mut highest[row]);
                    totals[row] = totals[row] * shrink + total;
                    sums[row * across..][..across]
                        .iter_mut()
                        .for_each(|it| *it = it.scaled(simd, shrink));
                }
                let weights = from_fn(|r| &cast_slice(&scores[r])[visible.start..]);
                for column in 0..across {
                    let panel = &values[column * self.tokens + first..][visible.clone()];
                    let mut products: [_; ROWS] = from_fn(|r| [sums[(tile + r) * across + column]]);
                    accumulate(simd, &mut products, weights, [panel], [Prefetch::ahead_in(panel)]);
                    (0..ROWS).for_each(|r| sums[(tile + r) * across + column] = products[r][0]);
                }
            }
        }
        for (row, total) in cast_slice_mut::<_, f32>(&mut sums).chunks_mut(self.columns).zip(totals)
        {
            row.iter_mut().for_each(|sum| *sum /= total);
        }
        sums
    }
}

/// Turns the first `count` scores into unnormalised weights, and raises `highest` to the highest of
/// them. Returns the factor for the earlier weights, and the sum of these.
#[inline(always)]
fn weigh<S: Simd>(simd: S, scores: &mut [f32], count: usize, highest: &mut f32) -> (f32, f32) {
    // In whole panels, no loop has a scalar end.
    let scores = &mut scores[..count.next_multiple_of(PANEL)];
    scores[count..].fill(f32::NEG_INFINITY);
    let raised = math::max(scores).max(*highest);
    scores.iter_mut().for_each(|score| *score = math::fused_exp(simd, *score - raised));
    let shrink = math::fused_exp(simd, std::mem::replace(highest, raised) - raised);
    (shrink, math::sum(scores))
}

impl BiasTable {
    fn of_head(&self, head: usize) -> &[f32] {
        let width = 2 * self.max_distance + 1;
        &self.values[head * width..][..width]
    }
}

/// `distance` is that from the query to the key of the first score.
#[inline(always)]
fn add_bias(scores: &mut [f32], bias: &[f32], distance: isize) {
    let last = bias.len() as isize - 1;
    for (index, score) in (distance + last / 2..).zip(scores) {
        *score += bias[index.clamp(0, last) as usize];
    }
}
