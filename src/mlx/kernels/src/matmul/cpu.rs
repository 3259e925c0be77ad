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
use crate::Tensor;
use crate::cpu::{
    Disjoint, Lanes, MAX_TILE_ROWS, PANEL, Stored, Workers, accumulate, node, vectorized,
    with_tile_rows,
};
use crate::tensor::dims;

/// A thread's weights stay in its L2 cache while it passes its tokens over them.
const PIECE_BYTES: usize = 192 << 10;
const PIECE_TOKENS: usize = 20 * MAX_TILE_ROWS;

pub struct Packed<W>(Arc<Panels<W>>);

struct Panels<W> {
    memory: MmapMut,
    inputs: usize,
    outputs: usize,
    /// What each sum starts from: zeros if there is no bias.
    bias: Vec<Lanes>,
    workers: Arc<Workers>,
    stored: PhantomData<W>,
}

impl<W: Stored> Packed<W> {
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
        let panels = Panels { memory, inputs, outputs, bias: starts, workers, stored: PhantomData };
        Ok(Self(Arc::new(panels)))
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

impl<W: Stored> Matrix for Packed<W> {
    fn apply(&self, x: &Array) -> Result<Array> {
        let panels = self.0.clone();
        ensure!(x.shape()[1..] == dims([panels.inputs]), "cannot project {:?}", x.shape());
        let shape = [x.dim(0), panels.outputs as i32];
        let [y] = node([x], [(&shape, Dtype::Float32)], move |[x], [y]| {
            panels.multiply(x.read(), y.write())
        })?;
        Ok(y)
    }

    fn rows(&self, ids: &Array) -> Result<Array> {
        let panels = self.0.clone();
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

    fn multiply(&self, x: &[f32], y: &mut [f32]) {
        let (tokens, panels) = (x.len() / self.inputs, self.bias.len());
        let across = self.memory.len().div_ceil(PIECE_BYTES).next_multiple_of(self.workers.count());
        let (across, down) = (across.min(panels), tokens.div_ceil(PIECE_TOKENS));
        let y = Disjoint::new(y);
        self.workers.run(across * down, |piece| {
            let panels = share(0..panels, across, piece / down);
            let tokens = share(0..tokens, down, piece % down);
            let tiles = tokens.len().div_ceil(MAX_TILE_ROWS);
            for tile in (0..tiles).map(|tile| share(tokens.clone(), tiles, tile)) {
                with_tile_rows!(tile.len(), |ROWS| vectorized!(|simd| {
                    self.strip::<_, ROWS>(simd, x, tile.start, panels.clone(), &y)
                }));
            }
        });
    }

    #[inline(always)]
    fn strip<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        x: &[f32],
        token: usize,
        mut panels: Range<usize>,
        y: &Disjoint<f32>,
    ) {
        // With few rows, one panel has too few independent sums to hide the latency of an FMA.
        while ROWS <= MAX_TILE_ROWS / 2 && panels.len() >= 2 {
            self.tile::<S, ROWS, 2>(simd, x, token, panels.start, y);
            panels.start += 2;
        }
        for panel in panels {
            self.tile::<S, ROWS, 1>(simd, x, token, panel, y);
        }
    }

    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        &self,
        simd: S,
        x: &[f32],
        token: usize,
        panel: usize,
        y: &Disjoint<f32>,
    ) {
        let mut sums = [std::array::from_fn(|p| self.bias[panel + p]); ROWS];
        let rows = std::array::from_fn(|r| &x[(token + r) * self.inputs..]);
        let panels = std::array::from_fn::<_, PANELS, _>(|p| self.panel(panel + p));
        accumulate(simd, &mut sums, rows, panels);

        let width = (PANELS * PANEL).min(self.outputs - panel * PANEL);
        for (r, sums) in sums.into_iter().enumerate() {
            let start = (token + r) * self.outputs + panel * PANEL;
            // SAFETY: `multiply` gives each pair of a token and a panel to one tile.
            let y = unsafe { y.part(start..start + width) };
            let sums: &[f32] = bytemuck::cast_slice(&sums);
            // A copy of a known length is a few stores, not a call.
            if width == sums.len() {
                y.copy_from_slice(sums)
            } else {
                y.copy_from_slice(&sums[..width])
            }
        }
    }
}

/// One of `parts` nearly equal parts of `whole`.
fn share(whole: Range<usize>, parts: usize, part: usize) -> Range<usize> {
    whole.start + whole.len() * part / parts..whole.start + whole.len() * (part + 1) / parts
}
