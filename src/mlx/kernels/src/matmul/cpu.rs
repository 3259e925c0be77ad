//! Weights packed at load into panels of sixteen outputs, `[panel][input][output]`, so that a
//! product reads them once, in order.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use memmap2::MmapMut;
use mlx_rs::{Array, Dtype};
use pulp::Simd;

use super::Matrix;
use crate::cpu::{
    Disjoint, Lanes, MAX_TILE_ROWS, PANEL, Prefetch, Stored, Workers, accumulate, node, vectorized,
    with_tile_rows,
};
use crate::tensor::dims;
use crate::{Float, Tensor};

/// A thread takes about this much of the weights and of the input, so both stay in its L2 cache.
const PIECE_BYTES: usize = 256 << 10;

pub struct Panels<W> {
    memory: MmapMut,
    inputs: usize,
    outputs: usize,
    /// What each sum starts from: zeros if there is no bias.
    bias: Vec<Lanes>,
    workers: Arc<Workers>,
    stored: PhantomData<W>,
}

impl<W: Stored> Panels<W> {
    pub fn load(parts: &[Tensor], bias: Option<Vec<f32>>, workers: Arc<Workers>) -> Result<Self> {
        let inputs = parts[0].shape[1];
        let outputs: usize = parts.iter().map(|part| part.shape[0]).sum();
        let panels = outputs.div_ceil(PANEL);
        let mut memory = MmapMut::map_anon(panels * inputs * size_of::<[W; PANEL]>())?;
        // Only a hint, which some kernels refuse.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);

        let packed = Disjoint::new(bytemuck::cast_slice_mut::<u8, [W; PANEL]>(&mut memory));
        let results = workers.map(panels, |panel| {
            // SAFETY: each piece has its own panel.
            pack(parts, panel * PANEL, unsafe { packed.part(panel * inputs..(panel + 1) * inputs) })
        });
        results.into_iter().collect::<Result<()>>()?;

        let mut starts = vec![Lanes::default(); panels];
        if let Some(bias) = bias {
            bytemuck::cast_slice_mut(&mut starts)[..outputs].copy_from_slice(&bias);
        }
        Ok(Self { memory, inputs, outputs, bias: starts, workers, stored: PhantomData })
    }
}

/// Fills the panel whose first output is row `first` of the stacked parts.
fn pack<W: Stored>(parts: &[Tensor], first: usize, panel: &mut [[W; PANEL]]) -> Result<()> {
    let inputs = panel.len();
    let mut part_start = 0;
    for part in parts {
        let wanted = first.max(part_start)..(first + PANEL).min(part_start + part.shape[0]);
        if !wanted.is_empty() {
            let elements = (wanted.start - part_start) * inputs..(wanted.end - part_start) * inputs;
            for (output, row) in wanted.zip(part.read::<W>(elements)?.chunks(inputs)) {
                let place = W::place(output - first);
                panel.iter_mut().zip(row).for_each(|(packed, &weight)| packed[place] = weight);
            }
        }
        part_start += part.shape[0];
    }
    Ok(())
}

impl<W: Stored> Matrix for Arc<Panels<W>> {
    fn apply(&self, x: &Array) -> Result<Array> {
        let panels = self.clone();
        ensure!(x.shape()[1..] == dims([panels.inputs]), "cannot project {:?}", x.shape());
        let shape = [x.dim(0), panels.outputs as i32];
        let [y] = node([x], [(&shape, Dtype::Float32)], move |[x], [y]| {
            panels.multiply(x.read(), y.write())
        })?;
        Ok(y)
    }

    fn rows(&self, ids: &Array) -> Result<Array> {
        let panels = self.clone();
        let shape = [ids.dim(0), panels.inputs as i32];
        let [rows] = node([ids], [(&shape, Dtype::Float32)], move |[ids], [rows]| {
            let ids = ids.read::<u32>();
            panels.workers.fill_rows(rows.write(), panels.inputs, |token, row: &mut [f32]| {
                let id = ids[token] as usize;
                for (value, packed) in row.iter_mut().zip(panels.panel(id / PANEL)) {
                    *value = packed[W::place(id % PANEL)].widen();
                }
            });
        })?;
        Ok(rows)
    }
}

impl<W: Stored> Panels<W> {
    #[inline(always)]
    fn panel(&self, index: usize) -> &[[W; PANEL]] {
        &bytemuck::cast_slice(&self.memory)[index * self.inputs..][..self.inputs]
    }

    pub fn multiply(&self, x: &[f32], y: &mut [f32]) {
        let (tokens, panels) = (x.len() / self.inputs, self.bias.len());
        let across = self.memory.len().div_ceil(PIECE_BYTES).next_multiple_of(self.workers.count());
        let across = across.min(panels);
        let down = size_of_val(x).div_ceil(PIECE_BYTES).min(tokens.div_ceil(4 * MAX_TILE_ROWS));
        let tiles = tokens.div_ceil(MAX_TILE_ROWS);
        let product = Product { matrix: self, x, y: Disjoint::new(y), tokens, tiles };
        self.workers.run(across * down, |piece| {
            let panels = share(0..panels, across, piece / down);
            if tiles == 1 {
                product.stream(panels);
            } else {
                product.reuse(panels, share(0..tiles, down, piece % down));
            }
        });
    }
}

/// `y = x · Wᵀ + bias`, with the tokens cut into nearly equal tiles.
struct Product<'a, W> {
    matrix: &'a Panels<W>,
    x: &'a [f32],
    y: Disjoint<'a, f32>,
    tokens: usize,
    tiles: usize,
}

impl<W: Stored> Product<'_, W> {
    /// For a single tile, which is as fast as the weights arrive from memory.
    fn stream(&self, mut panels: Range<usize>) {
        with_tile_rows!(self.tokens, |ROWS| vectorized!(|simd| {
            // With few rows, one panel has too few independent sums to hide an FMA's latency.
            while ROWS <= MAX_TILE_ROWS / 2 && panels.len() >= 2 {
                let pair = [self.matrix.panel(panels.start), self.matrix.panel(panels.start + 1)];
                self.tile::<_, W, ROWS, 2>(
                    simd,
                    0,
                    panels.start,
                    pair,
                    pair.map(Prefetch::ahead_in),
                );
                panels.start += 2;
            }
            for index in panels {
                let panel = self.matrix.panel(index);
                self.tile::<_, W, ROWS, 1>(simd, 0, index, [panel], [Prefetch::ahead_in(panel)]);
            }
        }));
    }

    /// Passes several tiles over each panel. Many tiles repay widening it to f32 just once.
    fn reuse(&self, panels: Range<usize>, tiles: Range<usize>) {
        let widens = match W::FLOAT {
            Float::F32 => false,
            Float::Bf16 => tiles.len() >= 6,
            Float::F16 => true,
        };
        let mut wide = vec![Lanes::default(); if widens { self.matrix.inputs } else { 0 }];
        for index in panels {
            let panel = self.matrix.panel(index);
            if widens {
                vectorized!(|simd| for (wide, stored) in wide.iter_mut().zip(panel) {
                    *wide = W::widen_lanes(simd, stored);
                });
                self.pass_over::<f32>(index, bytemuck::cast_slice(&wide), tiles.clone());
            } else {
                self.pass_over(index, panel, tiles.clone());
            }
        }
    }

    /// Meanwhile each tile fetches its share of the next panel.
    fn pass_over<V: Stored>(&self, index: usize, panel: &[[V; PANEL]], tiles: Range<usize>) {
        let next = self.matrix.panel((index + 1).min(self.matrix.bias.len() - 1));
        for (part, tile) in tiles.clone().enumerate() {
            let tokens = share(0..self.tokens, self.tiles, tile);
            let ahead = Prefetch::share_of(next, part, tiles.len());
            with_tile_rows!(tokens.len(), |ROWS| vectorized!(|simd| {
                self.tile::<_, V, ROWS, 1>(simd, tokens.start, index, [panel], [ahead])
            }));
        }
    }

    #[inline(always)]
    fn tile<S: Simd, V: Stored, const ROWS: usize, const PANELS: usize>(
        &self,
        simd: S,
        token: usize,
        index: usize,
        panels: [&[[V; PANEL]]; PANELS],
        ahead: [Prefetch; PANELS],
    ) {
        let Panels { inputs, outputs, bias, .. } = self.matrix;
        let mut sums = [std::array::from_fn(|p| bias[index + p]); ROWS];
        let rows = std::array::from_fn(|r| &self.x[(token + r) * inputs..]);
        accumulate(simd, &mut sums, rows, panels, ahead);

        let width = (PANELS * PANEL).min(outputs - index * PANEL);
        for (r, sums) in sums.into_iter().enumerate() {
            let start = (token + r) * outputs + index * PANEL;
            // SAFETY: `multiply` gives each pair of a token and a panel to one tile.
            let y = unsafe { self.y.part(start..start + width) };
            // Whole panels are a few stores, where a copy of any length would be a call.
            let (whole, rest) = y.as_chunks_mut::<PANEL>();
            let mut sums = sums.iter();
            whole.iter_mut().zip(&mut sums).take(PANELS).for_each(|(y, sums)| *y = sums.0);
            if let Some(last) = sums.next() {
                rest.copy_from_slice(&last.0[..rest.len()]);
            }
        }
    }
}

/// One of `parts` nearly equal parts of `whole`.
fn share(whole: Range<usize>, parts: usize, part: usize) -> Range<usize> {
    whole.start + whole.len() * part / parts..whole.start + whole.len() * (part + 1) / parts
}
