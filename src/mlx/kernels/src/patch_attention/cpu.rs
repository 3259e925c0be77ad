//! An online softmax over stretches of keys, which a few dozen queries read while they
//! are in cache.

use std::array::from_fn;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use mlx_rs::{Array, Dtype};
use pulp::Simd;

use super::{PatchKernel, PatchSpec, Prepared, Run, all_queries, pieces};
use crate::cpu::{
    Disjoint, Lanes, MAX_TILE_ROWS, PANEL, Prefetch, Workers, accumulate, math, node, vectorized,
    widest,
};
use crate::tensor::dims;

const ROWS: usize = MAX_TILE_ROWS;
const PIECE_QUERIES: usize = 8 * ROWS;
const STRETCH_PANELS: usize = 16;

pub struct Tiled {
    pub spec: PatchSpec,
    pub workers: Arc<Workers>,
}

/// One head has its queries by patch, its keys in panels of patches, and its values in panels of
/// columns. Both sides are padded to whole panels.
#[derive(Clone, Copy)]
struct Layout {
    spec: PatchSpec,
    patches: usize,
    columns: usize,
}

impl Layout {
    fn new(spec: PatchSpec, patches: usize) -> Self {
        Self {
            spec,
            patches: patches.next_multiple_of(PANEL),
            columns: spec.head_dim.next_multiple_of(PANEL),
        }
    }

    fn part_len(self) -> usize {
        self.patches * self.columns
    }

    /// Where the heads lie in a buffer that has a panel to spare, for aligning them.
    fn heads_in(self, buffer: &[f32]) -> Range<usize> {
        let start = buffer.as_ptr().align_offset(size_of::<Lanes>());
        start..start + self.spec.heads * 3 * self.part_len()
    }
}

impl PatchKernel for Tiled {
    fn prepare(&self, qkv: &Array, rotations: &Array) -> Result<Array> {
        let (layout, workers) = (Layout::new(self.spec, qkv.dim(0) as usize), self.workers.clone());
        let shape = dims([self.spec.heads * 3 * layout.part_len() / PANEL + 1, PANEL]);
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
        let (layout, workers) = (Layout::new(self.spec, prepared.patches), self.workers.clone());
        let (queries, pieces) = (all_queries(runs), Vec::from_iter(pieces(runs, PIECE_QUERIES)));
        let shape = dims([queries.len(), self.spec.width()]);
        let [results] =
            node([&prepared.array], [(&shape, Dtype::Float32)], move |[all], [results]| {
                let (all, results) = (all.read::<f32>(), Disjoint::new(results.write::<f32>()));
                let (all, PatchSpec { heads, head_dim, .. }) =
                    (&all[layout.heads_in(all)], layout.spec);
                workers.run(heads * pieces.len(), |index| {
                    let (head, piece) = (index / pieces.len(), &pieces[index % pieces.len()]);
                    let parts = &all[head * 3 * layout.part_len()..][..3 * layout.part_len()];
                    let attended = widest!(|simd| layout.attend(simd, parts, piece));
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
        let PatchSpec { head_dim, frequencies, .. } = self.spec;
        parts.fill(0.0);
        let (queries, rest) = parts.split_at_mut(self.part_len());
        let (keys, values) =
            cast_slice_mut::<_, [f32; PANEL]>(rest).split_at_mut(self.part_len() / PANEL);
        let mut key = vec![0.0; head_dim];
        let patches = qkv.chunks(3 * self.spec.width()).zip(rotations.chunks(2 * frequencies));
        for (patch, (qkv, rotation)) in patches.enumerate() {
            let raw = |part: usize| &qkv[part * self.spec.width() + head * head_dim..][..head_dim];
            let query = &mut queries[patch * self.columns..][..head_dim];
            query.copy_from_slice(raw(0));
            math::rotate(query, rotation);
            query.iter_mut().for_each(|element| *element *= self.spec.scale());
            key.copy_from_slice(raw(1));
            math::rotate(&mut key, rotation);
            for (lanes, &element) in keys[patch / PANEL * self.columns..].iter_mut().zip(&key) {
                lanes[patch % PANEL] = element;
            }
            for (panel, elements) in raw(2).chunks(PANEL).enumerate() {
                values[panel * self.patches + patch][..elements.len()].copy_from_slice(elements);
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
    ) -> Vec<Lanes> {
        let (queries, rest) = parts.split_at(self.part_len());
        let (keys, values) = cast_slice::<_, [f32; PANEL]>(rest).split_at(self.part_len() / PANEL);
        let (rows, across) = (own.len().next_multiple_of(ROWS), self.columns / PANEL);
        let query = |row: usize| &queries[(own.start + row).min(own.end - 1) * self.columns..];
        let mut scores = vec![[Lanes::default(); STRETCH_PANELS]; rows];
        let mut sums = vec![Lanes::default(); rows * across];
        let (mut highest, mut totals) = ([f32::NEG_INFINITY; PIECE_QUERIES], [0.0; PIECE_QUERIES]);

        for first in (seen.start / PANEL * PANEL..seen.end).step_by(STRETCH_PANELS * PANEL) {
            let visible =
                seen.start.saturating_sub(first)..(seen.end - first).min(STRETCH_PANELS * PANEL);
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
                let raised = math::max(scores).max(highest[row]);
                let shrink = math::exp(std::mem::replace(&mut highest[row], raised) - raised);
                scores.iter_mut().for_each(|score| *score = math::exp(*score - raised));
                totals[row] = totals[row] * shrink + math::sum(scores);
                cast_slice_mut::<_, f32>(&mut sums[row * across..][..across])
                    .iter_mut()
                    .for_each(|sum| *sum *= shrink);
            }

            for column in 0..across {
                let panel = &values[column * self.patches + first..][visible.clone()];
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
