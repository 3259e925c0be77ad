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
#[cfg(target_arch = "aarch64")]
mod neon;
mod piece;
mod tile;
#[cfg(target_arch = "x86_64")]
mod vnni;

use std::ops::Range;

use activations::{Activations, TILE_ROWS, remainders};
use anyhow::Result;
use format::{BLOCK, Fp4, Iq4, STEPS, STRETCH, Vector, Whole};
use piece::Piece;
use tile::{Factors, Kernels};

use super::cpu::{
    CpuMatmul, Outputs, PIECE_BYTES, STREAMS, Streams, map_panels, read_panel, share, starting_sums,
};
use super::factors::PanelFactors;
use crate::cpu::{Lanes, PANEL, PagedBytes, Workers};
use crate::{Format, Scheme, Tensor};

/// A piece unpacks its weights once for this many tokens, whose sums stay in the cache meanwhile.
const PIECE_TOKENS: usize = 256;

pub struct CodePanels {
    /// Each stretch of each panel has its groups' factors, and then its blocks.
    memory: PagedBytes,
    panel_bytes: usize,
    stretches: Vec<Stretch>,
    factors: PanelFactors,
    kernels: Kernels,
    inputs: usize,
    outputs: usize,
    group: usize,
    bias: Vec<Lanes>,
}

/// Where a stretch lies in a panel.
struct Stretch {
    inputs: Range<usize>,
    groups: Range<usize>,
    bytes: Range<usize>,
    factor_bytes: usize,
}

impl Stretch {
    fn all(format: Format, width: usize) -> Vec<Self> {
        let (group, mut end) = (format.scheme.group(width), 0);
        let stretch = |first: usize| {
            let inputs = first..width.min(first + STRETCH);
            let (start, factor_bytes) = (end, PanelFactors::bytes(format, inputs.len()));
            end += factor_bytes + PANEL * inputs.len() * format.scheme.bits() / 8;
            let groups = inputs.start / group..inputs.end / group;
            Self { inputs, groups, bytes: start..end, factor_bytes }
        };
        (0..width).step_by(STRETCH).map(stretch).collect()
    }
}

impl CodePanels {
    pub fn load(
        parts: &[Tensor],
        format: Format,
        bias: Option<Vec<f32>>,
        workers: &Workers,
    ) -> Result<Self> {
        let inputs = parts[0].shape[1];
        let outputs: usize = parts.iter().map(|part| part.shape[0]).sum();
        let (kernels, group) = (kernels(format.scheme), format.scheme.group(inputs));
        let factors = PanelFactors::new(format, inputs, kernels.step_and_offset);
        let stretches = Stretch::all(format, inputs);
        let panel_bytes = stretches.last().map_or(0, |it| it.bytes.end);
        let memory = map_panels(outputs.div_ceil(PANEL), panel_bytes, workers, |index, panel| {
            let rows = read_panel(parts, index)?;
            let codes = rows.codes(kernels.bits);
            for stretch in &stretches {
                let (stored, blocks) =
                    panel[stretch.bytes.clone()].split_at_mut(stretch.factor_bytes);
                factors.pack(&rows, stretch.groups.clone(), stored);
                let blocks: &mut [Vector] = bytemuck::cast_slice_mut(blocks);
                for (output, codes) in codes.chunks(inputs).enumerate() {
                    let codes = codes[stretch.inputs.clone()].as_chunks().0;
                    (kernels.pack)(blocks, output, codes);
                }
            }
            Ok(())
        })?;
        Ok(Self {
            memory,
            panel_bytes,
            stretches,
            kernels,
            inputs,
            outputs,
            group,
            factors,
            bias: starting_sums(bias, outputs),
        })
    }

    /// Each stretch repeats any factor that the whole row shares.
    pub fn row_bytes(format: Format, width: usize) -> usize {
        (0..width).step_by(STRETCH).map(|first| format.row_bytes(STRETCH.min(width - first))).sum()
    }

    /// Widens the factors of a stretch of each panel. Returns the memory from the first one's codes
    /// on.
    fn open(&self, streams: Streams, stretch: &Stretch, factors: &mut [Factors]) -> &[u8] {
        let start = |panel: usize| panel * self.panel_bytes + stretch.bytes.start;
        let wide = factors.iter_mut().map(|wide| &mut wide[..stretch.groups.len()]);
        self.factors.widen(streams.panels().map(|panel| &self.memory[start(panel)..]).zip(wide));
        &self.memory[start(streams.first) + stretch.factor_bytes..]
    }
}

fn kernels(scheme: Scheme) -> Kernels {
    fn whole<const PARTS: usize>(bits: usize) -> Kernels {
        match bits {
            2 => Kernels::of::<Whole<2>, PARTS>(),
            3 => Kernels::of::<Whole<3>, PARTS>(),
            4 => Kernels::of::<Whole<4>, PARTS>(),
            5 => Kernels::of::<Whole<5>, PARTS>(),
            6 => Kernels::of::<Whole<6>, PARTS>(),
            _ => Kernels::of::<Whole<8>, PARTS>(),
        }
    }
    match scheme {
        Scheme::Mxfp4 => Kernels::of::<Fp4, 1>(),
        Scheme::Nvfp4 => Kernels::of::<Fp4, 2>(),
        Scheme::Iq4Nl => Kernels::of::<Iq4, 1>(),
        Scheme::Affine { bits, group: ..BLOCK } => whole::<2>(bits),
        _ => whole::<1>(scheme.bits()),
    }
}

impl CpuMatmul for CodePanels {
    fn shape(&self) -> [usize; 2] {
        [self.outputs, self.inputs]
    }

    fn multiply(&self, x: &[f32], y: &mut [f32], workers: &Workers) {
        let (tokens, panels) = (x.len() / self.inputs, self.bias.len());
        let rounded = Activations::new(x, self.inputs, self.group, self.kernels.is_wide, workers);
        let wanted = self.memory.len().div_ceil(PIECE_BYTES).min(panels.div_ceil(STREAMS));
        let across = wanted.next_multiple_of(workers.count()).min(panels);
        let down = tokens.div_ceil(PIECE_TOKENS);
        let y = Outputs::new(y, self.outputs);
        workers.run(across * down, |piece| {
            let tiles = share(0..tokens.div_ceil(TILE_ROWS), down, piece % down);
            let tokens = tiles.start * TILE_ROWS..tokens.min(tiles.end * TILE_ROWS);
            let panels = share(0..panels, across, piece / down);
            Piece { matrix: self, x: &rounded, y: &y, tokens }.run(panels);
        });
    }

    /// A second matmul adds back what quantising the activations lost.
    fn multiply_finely(&self, x: &[f32], y: &mut [f32], workers: &Workers) {
        if self.kernels.is_wide {
            return self.multiply(x, y, workers);
        }
        let mut both = vec![0.0; 2 * y.len()];
        self.multiply(&[x, &remainders(x)].concat(), &mut both, workers);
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
        let (output, mut factors) = (id % PANEL, [Factors::default()]);
        let panel = Streams { first: id / PANEL, stride: 1, count: 1 };
        for stretch in &self.stretches {
            let codes = self.open(panel, stretch, &mut factors);
            let blocks = bytemuck::cast_slice(codes).as_chunks().0;
            for (index, values) in row[stretch.inputs.clone()].chunks_mut(BLOCK / STEPS).enumerate()
            {
                let [scale, bias] = &factors[0][index * values.len() / self.group];
                let block = &blocks[index / STEPS * self.kernels.bits..];
                let levels = (self.kernels.levels)(block, output, index % STEPS);
                for (value, level) in values.iter_mut().zip(levels) {
                    *value = f32::from(level) * scale.0[output] + bias.0[output];
                }
            }
        }
    }
}
