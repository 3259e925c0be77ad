//! Unquantised weights on the CPU, packed at load into panels of sixteen outputs,
//! `[panel][input][output]`, so that a matmul reads them once, in order.

use std::marker::PhantomData;
use std::ops::Range;

use anyhow::Result;
use pulp::Simd;

use super::cpu::{
    CpuMatmul, Outputs, STREAMS, map_panels, pieces, rows_of_parts, share, starting_sums,
};
use crate::cpu::{
    Lanes, MAX_TILE_ROWS, PANEL, PagedBytes, Prefetch, Stored, Workers, accumulate, from_fn,
    vectorized, wide_vectors, widest, with_features, with_tile_rows,
};
use crate::{Float, Tensor};

pub struct Panels<W> {
    memory: PagedBytes,
    inputs: usize,
    outputs: usize,
    /// What each sum starts from: zeros if there is no bias.
    bias: Vec<Lanes>,
    stored: PhantomData<W>,
}

impl<W: Stored> Panels<W> {
    pub fn load(parts: &[Tensor], bias: Option<Vec<f32>>, workers: &Workers) -> Result<Self> {
        let inputs = parts[0].shape[1];
        let outputs: usize = parts.iter().map(|part| part.shape[0]).sum();
        let bytes = inputs * size_of::<[W; PANEL]>();
        let memory = map_panels(outputs.div_ceil(PANEL), bytes, workers, |index, panel| {
            pack::<W>(parts, index * PANEL, bytemuck::cast_slice_mut(panel))
        })?;
        Ok(Self {
            memory,
            inputs,
            outputs,
            bias: starting_sums(bias, outputs),
            stored: PhantomData,
        })
    }

    #[inline(always)]
    fn panel(&self, index: usize) -> &[[W; PANEL]] {
        &bytemuck::cast_slice(&self.memory)[index * self.inputs..][..self.inputs]
    }
}

/// Fills the panel whose first output is row `first` of the stacked parts.
fn pack<W: Stored>(parts: &[Tensor], first: usize, panel: &mut [[W; PANEL]]) -> Result<()> {
    let (inputs, mut places) = (panel.len(), (0..PANEL).map(W::place));
    for (part, rows) in rows_of_parts(parts, first..first + PANEL) {
        let values = part.read::<W>(rows.start * inputs..rows.end * inputs)?;
        for (row, place) in values.chunks(inputs).zip(&mut places) {
            panel.iter_mut().zip(row).for_each(|(packed, &weight)| packed[place] = weight);
        }
    }
    Ok(())
}

impl<W: Stored> CpuMatmul for Panels<W> {
    fn shape(&self) -> [usize; 2] {
        [self.outputs, self.inputs]
    }

    fn row(&self, id: usize, row: &mut [f32]) {
        for (value, packed) in row.iter_mut().zip(self.panel(id / PANEL)) {
            *value = packed[W::place(id % PANEL)].widen();
        }
    }

    fn multiply(&self, x: &[f32], y: &mut [f32], workers: &Workers) {
        let (tokens, panels) = (x.len() / self.inputs, self.bias.len());
        // A lone token reuses nothing, so its pieces need not fit the cache, and can fill every stream.
        let (together, bytes) =
            if tokens == 1 { (STREAMS, self.memory.len() / 2) } else { (2, self.memory.len()) };
        let groups = panels.div_ceil(together);
        let [across, down] = pieces(groups, bytes, tokens, size_of_val(x), workers);
        let tiles = tokens.div_ceil(MAX_TILE_ROWS);
        let job = Job { matrix: self, x, y: Outputs::new(y, self.outputs), tokens, tiles };
        if tiles == 1 {
            // Matrices lie in the order of their loading, which is that of their use.
            workers.prefetch_when_idle(self.memory.as_ptr_range().end);
        }
        workers.run(across * down, |piece| {
            let groups = share(0..groups, across, piece / down);
            let (mut rest, tiles) = (
                together * groups.start..panels.min(together * groups.end),
                share(0..tiles, down, piece % down),
            );
            // More panels at once are more streams from memory, and more independent sums to hide
            // an FMA's latency, if they fit the registers.
            if tokens == 1 {
                rest = widest!(|simd| job.stream::<_, 1, STREAMS>(simd, rest));
            }
            rest = match (wide_vectors(), tokens) {
                (Some(simd), _) => job.run::<_, 2>(simd, rest, &tiles),
                (None, 1..=3) => with_tile_rows!(tokens, ROWS, {
                    vectorized!(|simd| job.stream::<_, ROWS, 2>(simd, rest))
                }, 1 2 3),
                (None, _) => rest,
            };
            vectorized!(|simd| job.run::<_, 1>(simd, rest, &tiles));
        });
    }
}

/// `y = x · Wᵀ + bias`, with the tokens cut into nearly equal tiles.
struct Job<'a, W> {
    matrix: &'a Panels<W>,
    x: &'a [f32],
    y: Outputs<'a>,
    tokens: usize,
    tiles: usize,
}

impl<W: Stored> Job<'_, W> {
    /// Multiplies `panels` in groups of `PANELS`, and returns those left over.
    fn run<S: Simd, const PANELS: usize>(
        &self,
        simd: S,
        panels: Range<usize>,
        tiles: &Range<usize>,
    ) -> Range<usize> {
        if self.tiles == 1 {
            with_tile_rows!(self.tokens, |ROWS| self.stream::<S, ROWS, PANELS>(simd, panels))
        } else {
            self.reuse::<S, PANELS>(simd, panels, tiles)
        }
    }

    /// Multiplies a single tile, which is bound by how fast the weights arrive from memory.
    fn stream<S: Simd, const ROWS: usize, const PANELS: usize>(
        &self,
        simd: S,
        panels: Range<usize>,
    ) -> Range<usize> {
        // Each stream is one long run of panels.
        let stride = panels.len() / PANELS;
        with_features(
            simd,
            #[inline(always)]
            || {
                for first in panels.start..panels.start + stride {
                    let indices = from_fn(|p| first + p * stride);
                    let group = from_fn(|p| self.matrix.panel(indices[p]));
                    let ahead = from_fn(|p| Prefetch::ahead_in(group[p]));
                    self.tile::<S, W, ROWS, PANELS>(simd, 0, indices, group, ahead);
                }
                panels.start + stride * PANELS..panels.end
            },
        )
    }

    /// Passes several tiles over each panel. Only f16 is costly enough to widen beforehand.
    fn reuse<S: Simd, const PANELS: usize>(
        &self,
        simd: S,
        mut panels: Range<usize>,
        tiles: &Range<usize>,
    ) -> Range<usize> {
        let (inputs, mut wide) = (self.matrix.inputs, Vec::new());
        while panels.len() >= PANELS {
            let group: [_; PANELS] = from_fn(|p| self.matrix.panel(panels.start + p));
            if W::FLOAT == Float::F16 {
                wide.resize(PANELS * inputs, Lanes::default());
                with_features(
                    simd,
                    #[inline(always)]
                    || {
                        for (wide, panel) in wide.chunks_mut(inputs).zip(group) {
                            for (wide, stored) in wide.iter_mut().zip(panel) {
                                *wide = W::widen_lanes(simd, stored);
                            }
                        }
                    },
                );
                let group = from_fn(|p| bytemuck::cast_slice(&wide[p * inputs..][..inputs]));
                self.pass_over::<S, f32, PANELS>(simd, panels.start, group, tiles);
            } else {
                self.pass_over(simd, panels.start, group, tiles);
            }
            panels.start += PANELS;
        }
        panels
    }

    /// Runs every tile over a group of panels, while each tile prefetches its share of
    /// the next group.
    fn pass_over<S: Simd, V: Stored, const PANELS: usize>(
        &self,
        simd: S,
        index: usize,
        group: [&[[V; PANEL]]; PANELS],
        tiles: &Range<usize>,
    ) {
        let last = self.matrix.bias.len() - 1;
        let next = |p| self.matrix.panel(last.min(index + PANELS + p));
        let mut ahead = from_fn(|p| Prefetch::spread_over(next(p), tiles.len()));
        let indices = from_fn(|p| index + p);
        // The tiles have two sizes. Each size takes one call, which saves setting up every tile.
        let larger = (self.tokens % self.tiles).clamp(tiles.start, tiles.end);
        for run in [tiles.start..larger, larger..tiles.end].into_iter().filter(|it| !it.is_empty())
        {
            let first = share(0..self.tokens, self.tiles, run.start);
            with_tile_rows!(first.len(), |ROWS| with_features(
                simd,
                #[inline(always)]
                || for tile in 0..run.len() {
                    let token = first.start + tile * ROWS;
                    self.tile::<S, V, ROWS, PANELS>(simd, token, indices, group, ahead);
                    ahead = from_fn(|p| ahead[p].after(self.matrix.inputs));
                }
            ));
        }
    }

    #[inline(always)]
    fn tile<S: Simd, V: Stored, const ROWS: usize, const PANELS: usize>(
        &self,
        simd: S,
        token: usize,
        indices: [usize; PANELS],
        panels: [&[[V; PANEL]]; PANELS],
        ahead: [Prefetch; PANELS],
    ) {
        let Panels { inputs, bias, .. } = self.matrix;
        for index in indices {
            (token..token + ROWS).for_each(|token| self.y.prefetch(token, index));
        }
        let mut sums = [from_fn(|p| bias[indices[p]]); ROWS];
        let rows = from_fn(|r| &self.x[(token + r) * inputs..]);
        accumulate(simd, &mut sums, rows, panels, ahead);
        for (p, index) in indices.into_iter().enumerate() {
            // SAFETY: `multiply` gives each pair of a token and a panel to one tile.
            unsafe { self.y.store::<ROWS>(token, index, &from_fn(|row| sums[row][p])) };
        }
    }
}
