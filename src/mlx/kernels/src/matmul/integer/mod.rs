//! Quantised matmuls on the CPU. Codes stay packed, in panels of sixteen outputs, and are
//! multiplied by activations that are quantised to integers too.
//!
//! A block's dot product is exact, and blocks add up in the order of the inputs. So an output has
//! the same bits in a tile of any shape.

mod activations;
#[cfg(target_arch = "x86_64")]
mod avx2;
mod dots;
mod format;
#[cfg(target_arch = "x86_64")]
mod vnni;

use std::ops::Range;

use activations::{Activations, TILE_ROWS, Tile, remainders, words};
use anyhow::Result;
use dots::Dots;
use format::{BLOCK, FP4_OFFSET, STEPS, Vector};
use pulp::Simd;

use super::cpu::{CpuMatmul, Outputs, map_panels, pieces, rows_of_parts, share, starting_sums};
use crate::cpu::{
    Lanes, PANEL, PagedBytes, Stored, Workers, from_fn, prefetch, vectorized, widest, with_stored,
    with_tile_rows,
};
use crate::quantized::{Rows, exponent_of, power_of_two};
use crate::{Float, Scheme, Tensor};

const PREFETCH_BYTES: usize = 2048;

pub struct CodePanels {
    /// Each panel has its groups' factors, and then its blocks.
    memory: PagedBytes,
    layout: Layout,
    outputs: usize,
    bias: Vec<Lanes>,
}

#[derive(Clone, Copy)]
struct Layout {
    scheme: Scheme,
    /// The type of the scales and biases.
    float: Float,
    inputs: usize,
    factor_bytes: usize,
    panel_bytes: usize,
}

/// A group's scales and biases.
type Factors = [Lanes; 2];

impl CodePanels {
    pub fn load(
        parts: &[Tensor],
        scheme: Scheme,
        bias: Option<Vec<f32>>,
        workers: &Workers,
    ) -> Result<Self> {
        let (inputs, float) = (parts[0].shape[1], parts[0].float);
        let outputs: usize = parts.iter().map(|part| part.shape[0]).sum();
        let factor_bytes = PANEL * inputs / scheme.group() * scheme.factor_bytes(float);
        let factor_bytes = factor_bytes.next_multiple_of(size_of::<Vector>());
        let panel_bytes = factor_bytes + PANEL * inputs * scheme.bits() / 8;
        let layout = Layout { scheme, float, inputs, factor_bytes, panel_bytes };
        let memory = map_panels(outputs.div_ceil(PANEL), panel_bytes, workers, |index, panel| {
            let mut rows = Rows::default();
            for (part, wanted) in rows_of_parts(parts, index * PANEL..(index + 1) * PANEL) {
                part.read_codes(wanted, &mut rows)?;
            }
            layout.pack(&rows, panel);
            Ok(())
        })?;
        Ok(Self { memory, layout, outputs, bias: starting_sums(bias, outputs) })
    }

    /// Widens the panel's factors into `factors`, and returns its blocks.
    fn open(&self, index: usize, factors: &mut [Factors]) -> &[Vector] {
        let Layout { scheme, float, factor_bytes, panel_bytes, .. } = self.layout;
        let (stored, blocks) =
            self.memory[index * panel_bytes..][..panel_bytes].split_at(factor_bytes);
        if scheme == Scheme::Mxfp4 {
            vectorized!(|_simd| for (factors, exponents) in
                factors.iter_mut().zip(stored.as_chunks::<PANEL>().0)
            {
                let halves = exponents.map(|exponent| power_of_two(exponent) / 2.0);
                *factors = [Lanes(halves), Lanes(halves.map(|half| -FP4_OFFSET * half))];
            });
        } else {
            with_stored!(float, |W| widest!(|simd| {
                let stored = bytemuck::cast_slice::<_, [W; PANEL]>(stored);
                for (wide, stored) in factors.as_flattened_mut().iter_mut().zip(stored) {
                    *wide = W::widen_lanes(simd, stored);
                }
            }));
        }
        bytemuck::cast_slice(blocks)
    }

    fn room_for_factors(&self) -> Vec<Factors> {
        vec![Factors::default(); self.layout.inputs / self.layout.scheme.group()]
    }
}

impl Layout {
    fn pack(self, rows: &Rows, panel: &mut [u8]) {
        let (bits, groups) = (self.scheme.bits(), self.inputs / self.scheme.group());
        let (factors, blocks) = panel.split_at_mut(self.factor_bytes);
        let blocks: &mut [Vector] = bytemuck::cast_slice_mut(blocks);
        for (output, codes) in rows.codes(bits).chunks(self.inputs).enumerate() {
            for (block, codes) in blocks.chunks_mut(bits).zip(codes.as_chunks().0) {
                format::pack(block, output, codes);
            }
            for (group, at) in (output * groups..(output + 1) * groups).enumerate() {
                if self.scheme == Scheme::Mxfp4 {
                    factors[group * PANEL + output] = exponent_of(rows.scales[at]);
                    continue;
                }
                with_stored!(self.float, |W| {
                    let both = &mut bytemuck::cast_slice_mut::<_, [[W; PANEL]; 2]>(factors)[group];
                    both[0][W::place(output)] = W::narrow(rows.scales[at]);
                    both[1][W::place(output)] = W::narrow(rows.biases[at]);
                });
            }
        }
    }
}

impl CpuMatmul for CodePanels {
    fn shape(&self) -> [usize; 2] {
        [self.outputs, self.layout.inputs]
    }

    fn multiply(&self, x: &[f32], y: &mut [f32], workers: &Workers) {
        let Layout { scheme, inputs, .. } = self.layout;
        let (tokens, panels) = (x.len() / inputs, self.bias.len());
        let rounded = Activations::new(x, inputs, scheme, workers);
        let input_bytes = x.len() / BLOCK * words(scheme.bits()) * size_of::<u32>();
        let [across, down] = pieces(panels, self.memory.len(), tokens, input_bytes, workers);
        let pass = match (scheme, scheme.bits()) {
            (Scheme::Mxfp4, _) => Job::pass::<4, true>,
            (_, 2) => Job::pass::<2, false>,
            (_, 3) => Job::pass::<3, false>,
            (_, 4) => Job::pass::<4, false>,
            (_, 5) => Job::pass::<5, false>,
            (_, 6) => Job::pass::<6, false>,
            _ => Job::pass::<8, false>,
        };
        let job = Job { matrix: self, x: &rounded, y: Outputs::new(y, self.outputs), tokens };
        workers.run(across * down, |piece| {
            let tiles = share(0..tokens.div_ceil(TILE_ROWS), down, piece % down);
            pass(&job, share(0..panels, across, piece / down), tiles);
        });
    }

    /// A second matmul adds back what quantising the activations lost.
    fn multiply_finely(&self, x: &[f32], y: &mut [f32], workers: &Workers) {
        if self.layout.scheme.bits() == 8 {
            return self.multiply(x, y, workers);
        }
        let mut both = vec![0.0; 2 * y.len()];
        self.multiply(&[x, &remainders(x, self.layout.scheme)].concat(), &mut both, workers);
        let bias: &[f32] = bytemuck::cast_slice(&self.bias);
        workers.fill_rows(y, self.outputs, |token, y| {
            let [rounded, lost] = [0, both.len() / 2].map(|at| &both[at + token * y.len()..]);
            for ((y, bias), (rounded, lost)) in y.iter_mut().zip(bias).zip(rounded.iter().zip(lost))
            {
                *y = rounded + (lost - bias);
            }
        });
    }

    fn row(&self, id: usize, row: &mut [f32]) {
        let (scheme, output) = (self.layout.scheme, id % PANEL);
        let mut factors = self.room_for_factors();
        let blocks = self.open(id / PANEL, &mut factors).chunks(scheme.bits());
        for (index, (block, values)) in blocks.zip(row.chunks_mut(BLOCK)).enumerate() {
            let [scale, bias] =
                factors[index * BLOCK / scheme.group()].map(|lanes| lanes.0[output]);
            let levels = (0..STEPS)
                .flat_map(|step| format::levels(block, output, step, scheme == Scheme::Mxfp4));
            for (value, level) in values.iter_mut().zip(levels) {
                *value = f32::from(level) * scale + bias;
            }
        }
    }
}

struct Job<'a> {
    matrix: &'a CodePanels,
    x: &'a Activations,
    y: Outputs<'a>,
    tokens: usize,
}

/// A panel, ready to be multiplied.
struct Panel<'a> {
    index: usize,
    blocks: &'a [Vector],
    factors: &'a [Factors],
}

impl Job<'_> {
    fn pass<const BITS: usize, const FP4: bool>(&self, panels: Range<usize>, tiles: Range<usize>) {
        let mut factors = self.matrix.room_for_factors();
        for index in panels {
            let blocks = self.matrix.open(index, &mut factors);
            let panel = Panel { index, blocks, factors: &factors };
            for tile in tiles.clone() {
                with_tile_rows!(TILE_ROWS.min(self.tokens - tile * TILE_ROWS), ROWS, {
                    self.dispatch::<BITS, FP4, ROWS>(tile, &panel)
                }, 1 2 3 4);
            }
        }
    }

    #[inline(always)]
    fn dispatch<const BITS: usize, const FP4: bool, const ROWS: usize>(
        &self,
        tile: usize,
        panel: &Panel,
    ) {
        #[cfg(target_arch = "x86_64")]
        if let Some(vnni) = vnni::Vnni::try_new() {
            return vnni.run(
                #[inline(always)]
                || self.tile::<BITS, FP4, ROWS>(vnni.vectors(), vnni, tile, panel),
            );
        }
        vectorized!(|simd| self.tile::<BITS, FP4, ROWS>(simd, simd, tile, panel));
    }

    #[inline(always)]
    fn tile<const BITS: usize, const FP4: bool, const ROWS: usize>(
        &self,
        simd: impl Simd,
        integers: impl Dots,
        tile: usize,
        &Panel { index, blocks, factors }: &Panel,
    ) {
        let (first, Tile { codes, scales, sums: totals }) = (tile * TILE_ROWS, self.x.tile(tile));
        self.y.prefetch::<ROWS, 1>(first, index);
        let mut sums = [[self.matrix.bias[index]]; ROWS];
        let to_group = scales.len().trailing_zeros() - factors.len().trailing_zeros();
        let blocks = &blocks.as_chunks::<BITS>().0[..scales.len()];
        for at in 0..scales.len() {
            let (block, scales) = (&blocks[at], &scales[at]);
            for line in 0..BITS {
                prefetch(
                    block.as_ptr().wrapping_add(line).wrapping_byte_add(PREFETCH_BYTES).cast(),
                );
            }
            let [weight_scales, _] = &factors[at >> to_group];
            let codes = &codes[at * TILE_ROWS * words(BITS)..][..TILE_ROWS * words(BITS)];
            let tokens = from_fn(|row| &codes[row * words(BITS)..][..words(BITS)]);
            let dots = integers.dots::<BITS, FP4, ROWS>(block, tokens);
            for row in 0..ROWS {
                let dots = Lanes(from_fn(|lane| dots[row][lane] as f32));
                sums[row][0].add_product(simd, scales[row], weight_scales, &dots);
            }
        }
        for ([_, biases], totals) in factors.iter().zip(totals) {
            for row in 0..ROWS {
                sums[row][0].add_scaled(simd, totals[row], biases);
            }
        }
        // SAFETY: `multiply` gives each pair of a tile and a panel to one piece.
        unsafe { self.y.store(first, index, &sums) };
    }
}
