//! An online softmax over stretches of keys, which a few dozen queries read while they
//! are in cache.

use std::array::from_fn;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use mlx_rs::{Array, Dtype};
use pulp::Simd;

use super::{BiasTable, EncoderKernel, EncoderSpec, Prepared, Run, all_queries, pieces};
use crate::cpu::{
    Disjoint, Lanes, MAX_TILE_ROWS, PANEL, Prefetch, Workers, accumulate, math, node, vectorized,
    widest,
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
                workers.fill_rows(&mut all[heads], 3 * layout.part_len(), |head, parts| {
                    vectorized!(|_simd| layout.fill_head(head, qkv, rotations, parts))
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
    #[inline(always)]
    fn fill_head(self, head: usize, qkv: &[f32], rotations: &[f32], parts: &mut [f32]) {
        let EncoderSpec { head_dim, frequencies, .. } = self.spec;
        parts.fill(0.0);
        let (queries, rest) = parts.split_at_mut(self.part_len());
        let (keys, values) =
            cast_slice_mut::<_, [f32; PANEL]>(rest).split_at_mut(self.part_len() / PANEL);
        let mut key = vec![0.0; head_dim];
        for (token, qkv) in qkv.chunks(3 * self.spec.width()).enumerate() {
            let rotation = &rotations[token * 2 * frequencies..][..2 * frequencies];
            let raw = |part: usize| &qkv[part * self.spec.width() + head * head_dim..][..head_dim];
            let query = &mut queries[token * self.columns..][..head_dim];
            query.copy_from_slice(raw(0));
            math::rotate(query, rotation);
            query.iter_mut().for_each(|element| *element *= self.spec.scale());
            key.copy_from_slice(raw(1));
            math::rotate(&mut key, rotation);
            for (lanes, &element) in keys[token / PANEL * self.columns..].iter_mut().zip(&key) {
                lanes[token % PANEL] = element;
            }
            for (panel, elements) in raw(2).chunks(PANEL).enumerate() {
                values[panel * self.tokens + token][..elements.len()].copy_from_slice(elements);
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
        let mut scores = vec![[Lanes::default(); STRETCH_PANELS]; rows];
        let mut sums = vec![Lanes::default(); rows * across];
        let (mut highest, mut totals) = ([LOWEST_SCORE; PIECE_QUERIES], [0.0; PIECE_QUERIES]);

        for first_key in seen.clone().step_by(STRETCH_KEYS) {
            let first = first_key / PANEL * PANEL;
            let visible = first_key - first..seen.end.min(first_key + STRETCH_KEYS) - first;
            for index in 0..visible.end.div_ceil(PANEL) {
                let panel = &keys[(first / PANEL + index) * self.columns..][..self.spec.head_dim];
                for tile in (0..rows).step_by(ROWS) {
                    let mut products = [[Lanes::default()]; ROWS];
                    accumulate(
                        simd,
                        &mut products,
                        from_fn(|r| query(tile + r)),
                        [panel],
                        [Prefetch::ahead_in(panel)],
                    );
                    (0..ROWS).for_each(|r| scores[tile + r][index] = products[r][0]);
                }
            }

            for (row, scores) in scores.iter_mut().enumerate() {
                let scores = &mut cast_slice_mut::<_, f32>(scores)[visible.clone()];
                if let Some(bias) = bias {
                    add_bias(scores, bias, first_key as isize - (own.start + row) as isize);
                }
                let raised = math::max(scores).max(highest[row]);
                let shrink = math::exp(std::mem::replace(&mut highest[row], raised) - raised);
                scores.iter_mut().for_each(|score| *score = math::exp(*score - raised));
                totals[row] = totals[row] * shrink + math::sum(scores);
                cast_slice_mut::<_, f32>(&mut sums[row * across..][..across])
                    .iter_mut()
                    .for_each(|sum| *sum *= shrink);
            }

            for column in 0..across {
                let panel = &values[column * self.tokens + first..][visible.clone()];
                for tile in (0..rows).step_by(ROWS) {
                    let mut products: [_; ROWS] = from_fn(|r| [sums[(tile + r) * across + column]]);
                    let weights = from_fn(|r| &cast_slice(&scores[tile + r])[visible.start..]);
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
