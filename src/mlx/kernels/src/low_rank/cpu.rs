//! One thread takes a few tokens of one adapter through both matmuls, so no barrier is needed
//! between them.

use std::array::from_fn;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use mlx_rs::{Array, Dtype};
use pulp::Simd;

use super::choices::{Group, tiles};
use super::{AdapterChoices, Factors, LoraKernel};
use crate::cpu::{
    Disjoint, Lanes, MAX_TILE_ROWS, PANEL, Prefetch, Stored, Workers, accumulate, node, vectorized,
    with_tile_rows,
};

pub struct Panels<W> {
    adapters: Vec<Packed<W>>,
    shape: [usize; 2],
    workers: Arc<Workers>,
}

struct Packed<W> {
    /// The panels of `down` and then of each span, in the order in which they are read.
    panels: Vec<[W; PANEL]>,
    scales: Vec<f32>,
    /// The outputs and the ranks of each span.
    spans: Vec<[Range<usize>; 2]>,
}

impl<W: Stored> Panels<W> {
    pub fn new(shape: [usize; 2], adapters: &[Factors], workers: Arc<Workers>) -> Arc<Self> {
        let adapters = workers.map(adapters.len(), |index| {
            let Factors { down, scales, spans } = &adapters[index];
            let mut panels = pack(down, shape[1]);
            panels.extend(spans.iter().flat_map(|span| pack::<W>(&span.up, span.ranks.len())));
            panels.shrink_to_fit();
            let spans = spans.iter().map(|span| [span.outputs.clone(), span.ranks.clone()]);
            Packed { panels, scales: scales.clone(), spans: spans.collect() }
        });
        Arc::new(Self { adapters, shape, workers })
    }

    fn run(&self, groups: &[Group], x: &[f32], y: &[f32], sum: &mut [f32]) {
        let ([outputs, inputs], sum) = (self.shape, Disjoint::new(sum));
        let tiles = Vec::from_iter(tiles(groups, MAX_TILE_ROWS));
        self.workers.run(tiles.len(), |tile| {
            let (adapter, tokens) = tiles[tile];
            let adapter = adapter.and_then(|it| self.adapters.get(it));
            with_tile_rows!(tokens.len(), |ROWS| {
                let x: [_; ROWS] = from_fn(|r| &x[tokens[r] as usize * inputs..][..inputs]);
                let rows = from_fn(|r| {
                    let place = tokens[r] as usize * outputs..(tokens[r] as usize + 1) * outputs;
                    // SAFETY: each token is in one tile, once.
                    let row = unsafe { sum.part(place.clone()) };
                    row.copy_from_slice(&y[place]);
                    row
                });
                if let Some(adapter) = adapter {
                    vectorized!(|simd| adapter.add(simd, x, rows));
                }
            });
        });
    }
}

/// Packs rows of `depth` values, as `[panel][depth]`.
fn pack<W: Stored>(rows: &[f32], depth: usize) -> Vec<[W; PANEL]> {
    let mut panels = vec![[W::zeroed(); PANEL]; (rows.len() / depth).div_ceil(PANEL) * depth];
    for (index, row) in rows.chunks(depth).enumerate() {
        for (packed, &weight) in panels[index / PANEL * depth..].iter_mut().zip(row) {
            packed[W::place(index % PANEL)] = W::narrow(weight);
        }
    }
    panels
}

impl<W: Stored> Packed<W> {
    #[inline(always)]
    fn add<S: Simd, const ROWS: usize>(&self, simd: S, x: [&[f32]; ROWS], y: [&mut [f32]; ROWS]) {
        let (mut rest, ranks) = (&self.panels[..], self.scales.len());
        let mut low = vec![0.0; ROWS * ranks];
        for (index, scales) in self.scales.chunks(PANEL).enumerate() {
            for (r, [sums]) in multiply_next_panel(simd, x, &mut rest).iter().enumerate() {
                let low = &mut low[r * ranks + index * PANEL..];
                for (rank, scale) in scales.iter().enumerate() {
                    low[rank] = sums.0[rank] * scale;
                }
            }
        }
        for [outputs, read] in &self.spans {
            let low: [_; ROWS] = from_fn(|r| &low[r * ranks..][read.clone()]);
            for first in outputs.clone().step_by(PANEL) {
                let sums = multiply_next_panel(simd, low, &mut rest);
                for r in 0..ROWS {
                    let (y, [Lanes(sums)]) = (&mut y[r][first..outputs.end], sums[r]);
                    // With a constant length, this compiles to two vector additions.
                    match y.first_chunk_mut::<PANEL>() {
                        Some(y) => *y = from_fn(|column| y[column] + sums[column]),
                        None => y.iter_mut().zip(sums).for_each(|(y, sum)| *y += sum),
                    }
                }
            }
        }
    }
}

/// Multiplies `rows` by the first panel of `rest`, and advances `rest` past it.
#[inline(always)]
fn multiply_next_panel<S: Simd, W: Stored, const ROWS: usize>(
    simd: S,
    rows: [&[f32]; ROWS],
    rest: &mut &[[W; PANEL]],
) -> [[Lanes; 1]; ROWS] {
    let (panel, mut sums);
    ((panel, *rest), sums) = (rest.split_at(rows[0].len()), [[Lanes::default()]; ROWS]);
    accumulate(simd, &mut sums, rows, [panel], [Prefetch::ahead_in(panel)]);
    sums
}

impl<W: Stored> LoraKernel for Arc<Panels<W>> {
    fn add(&self, x: &Array, y: &Array, choices: &AdapterChoices) -> Result<Array> {
        let (panels, groups) = (self.clone(), choices.groups().clone());
        let [sum] = node([x, y], [(y.shape(), Dtype::Float32)], move |[x, y], [sum]| {
            panels.run(&groups, x.read(), y.read(), sum.write())
        })?;
        Ok(sum)
    }
}
