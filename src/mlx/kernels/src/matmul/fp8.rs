//! FP8 weights on the CPU. They span too many powers of two for whole numbers, so they are widened
//! a stretch at a time and multiplied as floats. Activations are not rounded.

use std::ops::Range;

use anyhow::Result;

use super::cpu::{CpuMatmul, Outputs, map_panels, pieces, read_panel, share, starting_sums};
use super::factors::{PanelFactors, Widened};
use crate::cpu::{
    Lanes, MAX_TILE_ROWS, PANEL, PagedBytes, Prefetch, Workers, accumulate, from_fn, prefetch,
    vectorized, with_tile_rows,
};
use crate::quantized::numbers::from_fp8;
use crate::{Format, Tensor};

/// The inputs that are widened at once, so that they stay in the L1 cache.
const STRETCH: usize = 128;

/// How far ahead of its reads a matmul prefetches.
const PREFETCH_BYTES: usize = 2048;

pub struct Fp8Panels {
    /// Each panel has its groups' factors, and then `[input][output]` of codes.
    memory: PagedBytes,
    factors: PanelFactors,
    factor_bytes: usize,
    inputs: usize,
    outputs: usize,
    bias: Vec<Lanes>,
}

impl Fp8Panels {
    pub fn load(
        parts: &[Tensor],
        format: Format,
        bias: Option<Vec<f32>>,
        workers: &Workers,
    ) -> Result<Self> {
        let inputs = parts[0].shape[1];
        let outputs: usize = parts.iter().map(|part| part.shape[0]).sum();
        let factors = PanelFactors::new(format, inputs, [1.0, 0.0]);
        let factor_bytes = PanelFactors::bytes(format, inputs);
        let bytes = factor_bytes + PANEL * inputs;
        let memory = map_panels(outputs.div_ceil(PANEL), bytes, workers, |index, panel| {
            let rows = read_panel(parts, index)?;
            let (stored, lines) = panel.split_at_mut(factor_bytes);
            factors.pack(&rows, 0..factors.groups, stored);
            for (output, codes) in rows.packed.chunks(inputs).enumerate() {
                lines.chunks_mut(PANEL).zip(codes).for_each(|(line, &code)| line[output] = code);
            }
            Ok(())
        })?;
        Ok(Self {
            memory,
            factors,
            factor_bytes,
            inputs,
            outputs,
            bias: starting_sums(bias, outputs),
        })
    }

    /// Widens the panel's factors into `factors`, and returns its codes.
    fn open(&self, index: usize, factors: &mut [Widened]) -> &[[u8; PANEL]] {
        let bytes = self.factor_bytes + PANEL * self.inputs;
        let (stored, codes) = self.memory[index * bytes..][..bytes].split_at(self.factor_bytes);
        self.factors.widen(std::iter::once((stored, factors)));
        codes.as_chunks().0
    }

    /// Each sum is one chain in the order of the inputs, so it has the same bits in any batch.
    fn pass(&self, x: &[f32], y: &Outputs, panels: Range<usize>, tokens: Range<usize>) {
        let mut factors = vec![Widened::default(); self.factors.groups];
        let (group, mut wide) = (self.inputs / factors.len(), [Lanes::default(); STRETCH]);
        let mut sums = vec![[Lanes::default()]; tokens.len()];
        for index in panels {
            let codes = self.open(index, &mut factors);
            sums.fill([self.bias[index]]);
            for (group_index, codes) in codes.chunks(group).enumerate() {
                let [scales, _] = &factors[group_index];
                for (stretch, codes) in codes.chunks(STRETCH).enumerate() {
                    let first =
                        tokens.start * self.inputs + group_index * group + stretch * STRETCH;
                    widen(codes, scales, &mut wide);
                    self.add_products(&x[first..], &wide[..codes.len()], &mut sums);
                }
            }
            for (token, sums) in tokens.clone().zip(&sums) {
                // SAFETY: `multiply` gives each pair of a token and a panel to one piece.
                unsafe { y.store(token, index, sums) };
            }
        }
    }

    fn add_products(&self, x: &[f32], weights: &[Lanes], sums: &mut [[Lanes; 1]]) {
        let weights: &[[f32; PANEL]] = bytemuck::cast_slice(weights);
        for (tile, sums) in sums.chunks_mut(MAX_TILE_ROWS).enumerate() {
            with_tile_rows!(sums.len(), |ROWS| vectorized!(|simd| {
                let rows = from_fn(|row| &x[(tile * MAX_TILE_ROWS + row) * self.inputs..]);
                let mut held: [_; ROWS] = from_fn(|row| sums[row]);
                accumulate(simd, &mut held, rows, [weights], [Prefetch::ahead_in(weights)]);
                sums.copy_from_slice(&held);
            }));
        }
    }
}

fn widen(codes: &[[u8; PANEL]], &Lanes(scales): &Lanes, wide: &mut [Lanes]) {
    vectorized!(|_simd| for (wide, line) in wide.iter_mut().zip(codes) {
        prefetch(line.as_ptr().wrapping_add(PREFETCH_BYTES));
        for lane in 0..PANEL {
            wide.0[lane] = from_fp8(line[lane]) * scales[lane];
        }
    });
}

impl CpuMatmul for Fp8Panels {
    fn shape(&self) -> [usize; 2] {
        [self.outputs, self.inputs]
    }

    fn multiply(&self, x: &[f32], y: &mut [f32], workers: &Workers) {
        let (tokens, panels) = (x.len() / self.inputs, self.bias.len());
        let [across, down] = pieces(panels, self.memory.len(), tokens, size_of_val(x), workers);
        let y = Outputs::new(y, self.outputs);
        workers.run(across * down, |piece| {
            let panels = share(0..panels, across, piece / down);
            self.pass(x, &y, panels, share(0..tokens, down, piece % down));
        });
    }

    fn row(&self, id: usize, row: &mut [f32]) {
        let mut factors = vec![Widened::default(); self.factors.groups];
        let (codes, group) = (self.open(id / PANEL, &mut factors), self.inputs / factors.len());
        for (input, (value, line)) in row.iter_mut().zip(codes).enumerate() {
            *value = from_fp8(line[id % PANEL]) * factors[input / group][0].0[id % PANEL];
        }
    }
}
