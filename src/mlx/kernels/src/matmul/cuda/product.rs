//! Matmuls on tensor cores that read weights in their stored format, for one matrix or a
//! stack of experts.

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype};

use super::Weights;
use crate::cuda::{Card, Kernel, Source};
use crate::tensor::dims;
use crate::{Backend, Float};

const SHARED: &str =
    concat!(include_str!("../../cuda/tensor_cores.cuh"), include_str!("weights.cuh"));

/// How many tokens a block takes. The first is `few.cu`'s, and the others `many.cu`'s.
const TILES: [usize; 4] = [8, 16, 32, 64];
const FEW_ROWS: usize = 16;

/// About as many rows of weights as a large card takes at once in `many.cu`.
const WANTED_ROWS: usize = 132 * RESIDENT_ROWS;
const RESIDENT_ROWS: usize = 256;
/// A split must read much more than the partial sums that it writes.
const LEAST_SPLIT_INPUTS: usize = 512;

pub struct TensorCoreMatmul {
    weights: Weights,
    /// The number of outputs of each matrix.
    outputs: usize,
    /// A placeholder if there is no bias, since a kernel needs an array even for what it
    /// does not use.
    bias: Array,
    /// How many splits of each block have ended. All are zero between launches.
    counters: Array,
    few: Kernel<5, 1>,
    /// A kernel for each tile size but the first.
    many: Vec<Kernel<6, 2>>,
}

/// Rows of a result, grouped by the matrix of a stack that makes them.
pub struct Tiles {
    /// The tile table, as `experts/group.cu` writes it.
    pub table: Array,
    pub count: usize,
    /// The tokens in a tile, from [`tile_for`].
    pub size: usize,
    pub rows: usize,
}

/// The smallest tile that holds these tokens, or else the largest.
pub fn tile_for(tokens: usize) -> usize {
    TILES.into_iter().find(|&size| size >= tokens).unwrap_or(TILES[TILES.len() - 1])
}

impl TensorCoreMatmul {
    pub fn suits(backend: &Backend, inputs: usize) -> Result<bool> {
        Ok(backend.float() != Float::F32
            && inputs.is_multiple_of(8)
            && Card::get()?.arch >= Card::AMPERE)
    }

    /// `stacked` says how many matrices `weights` and `bias` hold, for [`Self::apply_by_tile`].
    pub fn new(
        backend: &Backend,
        weights: Weights,
        bias: Option<Array>,
        stacked: Option<usize>,
    ) -> Result<Self> {
        let mut constants = weights.constants();
        constants.extend([
            format!("IS_BF16 = {}", backend.float() == Float::Bf16),
            format!("GROUPED = {}", stacked.is_some()),
            format!("BIASED = {}", bias.is_some()),
        ]);
        let (float, constants) = (backend.float(), &constants);
        let many = TILES[1..].iter().map(|&tile| many(float, &weights, tile, constants));
        let counters = backend.upload(&vec![0; WANTED_ROWS / many_rows(&weights)])?;
        counters.eval()?;
        Ok(Self {
            few: few(float, &weights, constants)?,
            many: many.collect::<Result<_>>()?,
            outputs: weights.rows() / stacked.unwrap_or(1),
            bias: bias.map_or_else(|| backend.vector(&[0.0; 8], backend.activations()), Ok)?,
            counters,
            weights,
        })
    }

    pub fn apply(&self, x: &Array) -> Result<Array> {
        let rows = x.dim(0) as usize;
        let size = tile_for(rows);
        self.apply_by_tile(
            x,
            &Tiles { table: self.counters.clone(), count: rows.div_ceil(size), size, rows },
        )
    }

    /// Multiplies each tile by its matrix. If the result has `n` times as many rows as `x`, each
    /// row of `x` makes `n` consecutive ones.
    pub fn apply_by_tile(&self, x: &Array, tiles: &Tiles) -> Result<Array> {
        let (Weights { codes, factors, inputs, .. }, outputs) = (&self.weights, self.outputs);
        ensure!(x.shape()[1..] == dims([*inputs]), "cannot multiply {:?}", x.shape());
        let y = (&dims([tiles.rows, outputs])[..], x.dtype());
        let sizes = &[*inputs, outputs, tiles.rows, tiles.rows / x.dim(0) as usize];
        let Some(many) = TILES[1..].iter().position(|&size| size == tiles.size) else {
            ensure!(tiles.size == TILES[0], "there is no tile of {}", tiles.size);
            let blocks = [tiles.count, outputs.div_ceil(FEW_ROWS)];
            let arrays = [codes, factors, &self.bias, x, &tiles.table];
            return self.few.launch_with(blocks, arrays, [y], sizes).map(|[y]| y);
        };

        let block_rows = many_rows(&self.weights);
        let blocks = outputs.div_ceil(block_rows);
        let rows = tiles.count * blocks * block_rows;
        let splits = (WANTED_ROWS / rows).min(inputs / LEAST_SPLIT_INPUTS).max(1);
        let partials = if splits > 1 { rows * tiles.size * splits } else { 1 };
        let [y, _] = self.many[many].launch_with(
            [tiles.count, blocks * splits],
            [codes, factors, &self.bias, x, &tiles.table, &self.counters],
            [y, (&dims([partials]), Dtype::Float32)],
            sizes,
        )?;
        Ok(y)
    }
}

/// Builds `few.cu`. Narrow codes take more arithmetic for each byte, so they gain more from extra
/// warps than from depth.
fn few(float: Float, weights: &Weights, constants: &[String]) -> Result<Kernel<5, 1>> {
    // A step is `PIECE` in `weights.cuh`, for four lanes.
    let (step, depth, resident_warps) = match weights.bits() {
        16 => (32, 4, 16),
        8 => (64, 2, 24),
        _ => (128, 1, 32),
    };
    let warps = 1 << (weights.inputs / (step * depth.max(2))).clamp(1, 8).ilog2();
    Kernel::new(Source {
        name: "few",
        code: &[SHARED, include_str!("few.cu")].concat(),
        float,
        threads: 32 * warps,
        constants: &[constants, &[format!("DEPTH = {depth}")]].concat(),
        starts_early: true,
        resident_blocks: resident_warps / warps,
        ..Source::default()
    })
}

fn many(
    float: Float,
    weights: &Weights,
    tile: usize,
    constants: &[String],
) -> Result<Kernel<6, 2>> {
    let steps = if weights.bits() >= 8 { 2 } else { 1 };
    Kernel::new(Source {
        name: "many",
        code: &[SHARED, include_str!("many.cu")].concat(),
        float,
        threads: many_rows(weights),
        constants: &[constants, &[format!("TOKENS = {tile}, STEPS = {steps}, DEPTH = 2")]].concat(),
        starts_early: true,
        resident_blocks: RESIDENT_ROWS / many_rows(weights),
        ..Source::default()
    })
}

/// The weight rows in a block of `many.cu`, which has a thread for each. Narrow codes are so few
/// bytes that more rows must share each copy of the tokens.
fn many_rows(weights: &Weights) -> usize {
    if weights.bits() < 8 { RESIDENT_ROWS } else { RESIDENT_ROWS / 2 }
}
