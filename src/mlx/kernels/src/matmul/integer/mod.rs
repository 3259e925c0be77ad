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

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use activations::{Activations, TILE_ROWS, Tile, remainders};
use anyhow::Result;
use dots::Dots;
use format::{BLOCK, Coding, Fp4, Iq4, STEPS, Vector, Whole};
use pulp::Simd;

use super::cpu::{CpuMatmul, Outputs, map_panels, pieces, read_panel, share, starting_sums};
use super::factors::{PREFETCH_BYTES, PanelFactors, Widened};
use crate::cpu::{
    Lanes, PANEL, PagedBytes, Workers, from_fn, prefetch, vectorized, with_tile_rows,
};
use crate::{Format, Scheme, Tensor};

pub fn load(
    parts: &[Tensor],
    format: Format,
    bias: Option<Vec<f32>>,
    workers: &Workers,
) -> Result<Arc<dyn CpuMatmul>> {
    let load = match (format.scheme, format.scheme.bits()) {
        (Scheme::Mxfp4 | Scheme::Nvfp4, _) => CodePanels::<Fp4>::load,
        (Scheme::Iq4Nl, _) => CodePanels::<Iq4>::load,
        (_, 2) => CodePanels::<Whole<2>>::load,
        (_, 3) => CodePanels::<Whole<3>>::load,
        (_, 4) => CodePanels::<Whole<4>>::load,
        (_, 5) => CodePanels::<Whole<5>>::load,
        (_, 6) => CodePanels::<Whole<6>>::load,
        _ => CodePanels::<Whole<8>>::load,
    };
    load(parts, format, bias, workers)
}

struct CodePanels<C> {
    /// Each panel has its groups' factors, and then its blocks.
    memory: PagedBytes,
    factors: PanelFactors,
    factor_bytes: usize,
    inputs: usize,
    outputs: usize,
    group: usize,
    bias: Vec<Lanes>,
    coding: PhantomData<fn() -> C>,
}

impl<C: Coding + 'static> CodePanels<C> {
    fn load(
        parts: &[Tensor],
        format: Format,
        bias: Option<Vec<f32>>,
        workers: &Workers,
    ) -> Result<Arc<dyn CpuMatmul>> {
        let inputs = parts[0].shape[1];
        let outputs: usize = parts.iter().map(|part| part.shape[0]).sum();
        let factors = PanelFactors::new(format, inputs, C::STEP_AND_OFFSET);
        let factor_bytes = factors.bytes();
        let bytes = factor_bytes + PANEL * inputs * C::BITS / 8;
        let memory = map_panels(outputs.div_ceil(PANEL), bytes, workers, |index, panel| {
            let rows = read_panel(parts, index)?;
            let (stored, blocks) = panel.split_at_mut(factor_bytes);
            factors.pack(&rows, stored);
            let blocks: &mut [Vector] = bytemuck::cast_slice_mut(blocks);
            for (output, codes) in rows.codes(C::BITS).chunks(inputs).enumerate() {
                for (block, codes) in blocks.chunks_exact_mut(C::BITS).zip(codes.as_chunks().0) {
                    format::pack(block, output, codes);
                }
            }
            Ok(())
        })?;
        let (group, bias) = (format.scheme.group(inputs), starting_sums(bias, outputs));
        let coding = PhantomData;
        Ok(Arc::new(Self { memory, factors, factor_bytes, inputs, outputs, group, bias, coding }))
    }

    /// Widens the panel's factors into `factors`, and returns its blocks.
    fn open(&self, index: usize, factors: &mut [Widened]) -> &[Vector] {
        let bytes = self.factor_bytes + PANEL * self.inputs * C::BITS / 8;
        let (stored, blocks) = self.memory[index * bytes..][..bytes].split_at(self.factor_bytes);
        self.factors.widen(stored, factors);
        bytemuck::cast_slice(blocks)
    }

    fn room_for_factors(&self) -> Vec<Widened> {
        vec![Widened::default(); self.factors.groups()]
    }
}

impl<C: Coding + 'static> CpuMatmul for CodePanels<C> {
    fn shape(&self) -> [usize; 2] {
        [self.outputs, self.inputs]
    }

    fn multiply(&self, x: &[f32], y: &mut [f32], workers: &Workers) {
        let (tokens, panels) = (x.len() / self.inputs, self.bias.len());
        let rounded = Activations::new(x, self.inputs, self.group, C::WORDS, workers);
        let input_bytes = x.len() / BLOCK * C::WORDS * size_of::<u32>();
        let [across, down] = pieces(panels, self.memory.len(), tokens, input_bytes, workers);
        let pass = if self.group < BLOCK { Job::pass::<2> } else { Job::pass::<1> };
        let job = Job { matrix: self, x: &rounded, y: Outputs::new(y, self.outputs), tokens };
        workers.run(across * down, |piece| {
            let tiles = share(0..tokens.div_ceil(TILE_ROWS), down, piece % down);
            pass(&job, share(0..panels, across, piece / down), tiles);
        });
    }

    /// A second matmul adds back what quantising the activations lost.
    fn multiply_finely(&self, x: &[f32], y: &mut [f32], workers: &Workers) {
        if C::IS_WIDE {
            return self.multiply(x, y, workers);
        }
        let mut both = vec![0.0; 2 * y.len()];
        self.multiply(&[x, &remainders(x, C::WORDS)].concat(), &mut both, workers);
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
        let (output, mut factors) = (id % PANEL, self.room_for_factors());
        let blocks = self.open(id / PANEL, &mut factors);
        for (index, values) in row.chunks_mut(BLOCK / STEPS).enumerate() {
            let [scale, bias] = &factors[index * values.len() / self.group];
            let block = &blocks[index / STEPS * C::BITS..];
            for (value, level) in
                values.iter_mut().zip(format::levels::<C>(block, output, index % STEPS))
            {
                *value = f32::from(level) * scale.0[output] + bias.0[output];
            }
        }
    }
}

struct Job<'a, C> {
    matrix: &'a CodePanels<C>,
    x: &'a Activations,
    y: Outputs<'a>,
    tokens: usize,
}

/// A panel, ready to be multiplied.
struct Panel<'a> {
    index: usize,
    blocks: &'a [Vector],
    factors: &'a [Widened],
}

/// `PARTS` is 2 if a block has two groups, and otherwise 1.
impl<C: Coding + 'static> Job<'_, C> {
    fn pass<const PARTS: usize>(&self, panels: Range<usize>, tiles: Range<usize>) {
        let mut factors = self.matrix.room_for_factors();
        for index in panels {
            let blocks = self.matrix.open(index, &mut factors);
            let panel = Panel { index, blocks, factors: &factors };
            for tile in tiles.clone() {
                with_tile_rows!(TILE_ROWS.min(self.tokens - tile * TILE_ROWS), ROWS, {
                    self.dispatch::<PARTS, ROWS>(tile, &panel)
                }, 1 2 3 4);
            }
        }
    }

    #[inline(always)]
    fn dispatch<const PARTS: usize, const ROWS: usize>(&self, tile: usize, panel: &Panel) {
        #[cfg(target_arch = "x86_64")]
        if let Some(vnni) = vnni::Vnni::try_new() {
            return vnni.run(
                #[inline(always)]
                || self.tile::<PARTS, ROWS>(vnni.vectors(), vnni, tile, panel),
            );
        }
        vectorized!(|simd| self.tile::<PARTS, ROWS>(simd, simd, tile, panel));
    }

    #[inline(always)]
    fn tile<const PARTS: usize, const ROWS: usize>(
        &self,
        simd: impl Simd,
        integers: impl Dots,
        tile: usize,
        &Panel { index, blocks, factors }: &Panel,
    ) {
        let (first, Tile { codes, scales, sums: totals }) = (tile * TILE_ROWS, self.x.tile(tile));
        self.y.prefetch::<ROWS, 1>(first, index);
        let mut sums = [[self.matrix.bias[index]]; ROWS];
        let to_group = (self.matrix.group * PARTS / BLOCK).ilog2();
        let blocks = blocks.chunks_exact(C::BITS).zip(codes.chunks_exact(TILE_ROWS * C::WORDS));
        for (at, ((block, codes), scales)) in blocks.zip(scales).enumerate() {
            for line in 0..C::BITS {
                prefetch(
                    block.as_ptr().wrapping_add(line).wrapping_byte_add(PREFETCH_BYTES).cast(),
                );
            }
            let tokens = from_fn(|row| &codes[row * C::WORDS..][..C::WORDS]);
            // A loop over the parts would not be unrolled.
            macro_rules! add_part {
                ($part:literal) => {
                    let [weight_scales, _] = &factors[(at * PARTS + $part) >> to_group];
                    let steps = $part * STEPS / PARTS..($part + 1) * STEPS / PARTS;
                    let dots = integers.dots::<C, ROWS>(block, tokens, steps);
                    for row in 0..ROWS {
                        let dots = Lanes(from_fn(|lane| dots[row][lane] as f32));
                        sums[row][0].add_product(simd, scales[row], weight_scales, &dots);
                    }
                };
            }
            add_part!(0);
            if PARTS == 2 {
                add_part!(1);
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
