//! Two launches serve every adapter: `shrink.cu` runs beside the base matmul, and `expand.cu` after.

use anyhow::{Result, ensure};
use mlx_rs::{Array, ops};

use super::choices::tiles;
use super::{AdapterChoices, Factors, LoraKernel, Span, on_device};
use crate::cuda::{Kernel, Source};
use crate::slab::FENCE;
use crate::tensor::dims;
use crate::{Activation, ActivationOp, Backend};

/// Ranks are padded to a multiple of this, which is a whole number of tensor core steps.
pub const RANK_MULTIPLE: usize = 16;

/// The most ranks of one adapter in one fused matmul.
const MAX_RANKS: usize = 2048;
/// The outputs that a warp of `expand.cu` takes: a whole line of the cache.
const GROUP: usize = 64;
const EXPAND_WARPS: usize = 4;
/// About as many blocks of `expand.cu` as a large GPU runs at once.
const EXPAND_BLOCKS: usize = 132 * RESIDENT_THREADS / (32 * EXPAND_WARPS);
/// Both kernels wait for memory, so registers are limited to let this many share a multiprocessor.
const RESIDENT_THREADS: usize = 384;
/// Inputs are cut into slices of about this many, each with ranks of its own, so that blocks are brief.
const SLICE_INPUTS: usize = 2048;
const MAX_SLICES: usize = 4;
/// The bytes of a row that a warp of `shrink.cu` loads at once.
const RUN_BYTES: usize = 128;
/// The bytes of a row that one tensor core step takes.
const STEP_BYTES: usize = 32;
/// These sizes match `Tile` and `Adapter` in `tile.cuh`.
const TILE: usize = 16;
const TILE_WORDS: usize = 2 + TILE;
const ADAPTER_WORDS: usize = 6;

pub struct TensorCores {
    backend: Backend,
    shrink: Kernel<6, 1>,
    expand: Kernel<6, 1>,
    expand_gated: Kernel<6, 1>,
    down: Array,
    up: Array,
    index: Array,
    outputs: usize,
    /// The blocks of `shrink.cu` for each tile.
    shrink_blocks: usize,
}

impl TensorCores {
    pub fn load(backend: &Backend, [outputs, inputs]: [usize; 2], all: &[Factors]) -> Result<Self> {
        let step_ranks = STEP_BYTES / backend.float().bytes();
        let run = RUN_BYTES / backend.float().bytes();
        let padded = inputs.next_multiple_of(run);
        let (mut downs, mut ups) = (Vec::new(), Vec::new());
        let mut index = vec![0; all.len() * ADAPTER_WORDS];
        for (adapter, factors) in all.iter().enumerate().filter(|it| !it.1.spans.is_empty()) {
            let ranks = factors.scales.len();
            ensure!(ranks <= MAX_RANKS, "an adapter's ranks in one matrix exceed {MAX_RANKS}");
            let (starts, steps, up) = grouped(factors, outputs, step_ranks);
            let (first_rank, first_step) = (downs.len() / padded, ups.len() / (GROUP * step_ranks));
            let scales_at = index.len() + starts.len();
            let header = [ranks, first_rank, first_step, steps, index.len(), scales_at];
            for (word, value) in index[adapter * ADAPTER_WORDS..].iter_mut().zip(header) {
                *word = value.try_into()?;
            }
            index.extend(starts.iter().map(|&rank| rank as u32));
            index.extend(factors.scales.iter().map(|scale| scale.to_bits()));
            downs.extend(in_runs(&factors.down, inputs, run));
            ups.extend(up);
        }
        ensure!(!ups.is_empty(), "no adapter updates this matrix");
        let most_ranks = all.iter().map(|it| it.scales.len()).fold(0, usize::max);
        let slices = inputs.div_ceil(SLICE_INPUTS).min(MAX_SLICES);
        let shared = [
            format!("ADAPTERS = {}u", all.len()),
            format!("SLICES = {slices}"),
            format!("TILE = {TILE}, MOST_RANKS = {most_ranks}, RANK_MULTIPLE = {RANK_MULTIPLE}"),
        ];
        let kernel = |name, code: &str, threads, own: &[String]| {
            let head =
                concat!(include_str!("../../cuda/tensor_cores.cuh"), include_str!("tile.cuh"));
            Kernel::new(Source {
                name,
                code: &[head, code].concat(),
                float: backend.float(),
                threads,
                constants: &[&shared, own].concat(),
                starts_early: true,
                resident_blocks: RESIDENT_THREADS / threads,
                ..Source::default()
            })
        };
        let expand = |is_gated: bool| {
            let own =
                [format!("OUTPUTS = {outputs}, GROUP = {GROUP}"), format!("GATED = {is_gated}")];
            kernel("expand", include_str!("expand.cu"), 32 * EXPAND_WARPS, &own)
        };
        let index = backend.upload(&index)?;
        index.eval()?;
        Ok(Self {
            backend: backend.clone(),
            shrink: kernel(
                "shrink",
                include_str!("shrink.cu"),
                TILE * RANK_MULTIPLE,
                &[format!("INPUTS = {inputs}")],
            )?,
            expand: expand(false)?,
            expand_gated: expand(true)?,
            down: on_device(backend, &downs, padded)?,
            up: on_device(backend, &ups, GROUP * step_ranks)?,
            index,
            outputs,
            shrink_blocks: slices * most_ranks / RANK_MULTIPLE,
        })
    }

    fn launch(
        &self,
        x: &Array,
        y: &Array,
        choices: &AdapterChoices,
        is_gated: bool,
    ) -> Result<Array> {
        // A copy that is launched only now is not yet written when the base matmul begins.
        let mut must_wait = x.strides() != [x.dim(1) as usize, 1];
        let tables = choices.tables(|| {
            must_wait = true;
            self.tables(choices)
        })?;
        let (table, low) = (&tables[0], &tables[1]);
        let tiles = table.size() / TILE_WORDS;
        let [fence] = self.shrink.launch_with(
            [self.shrink_blocks, tiles],
            [y, x, &self.down, &self.index, table, low],
            [FENCE],
            &[must_wait.into()],
        )?;
        let expand = if is_gated { &self.expand_gated } else { &self.expand };
        let width = self.outputs >> usize::from(is_gated);
        let [result] = expand.launch(
            [width.div_ceil(GROUP * EXPAND_WARPS).min(EXPAND_BLOCKS / tiles).max(1), tiles],
            [y, low, &self.up, &self.index, table, &fence],
            [(&dims([choices.tokens(), width]), y.dtype())],
        )?;
        Ok(result)
    }

    /// The tiles, and room for their ranks. That room serves the whole step, because a new array
    /// might be one that the base matmul still reads.
    fn tables(&self, choices: &AdapterChoices) -> Result<Vec<Array>> {
        let mut words = Vec::new();
        for (adapter, tokens) in tiles(choices.groups(), TILE) {
            words.extend([adapter.map_or(u32::MAX, |it| it as u32), tokens.len() as u32]);
            words.extend(tokens.iter().cycle().take(TILE));
        }
        let room = dims([words.len() / TILE_WORDS * MAX_SLICES * TILE, MAX_RANKS]);
        Ok(vec![self.backend.upload(&words)?, ops::zeros_dtype(&room, self.backend.activations())?])
    }
}

impl LoraKernel for TensorCores {
    fn add(&self, x: &Array, y: &Array, choices: &AdapterChoices) -> Result<Array> {
        self.launch(x, y, choices, false)
    }

    fn add_activated(
        &self,
        x: &Array,
        y: &Array,
        choices: &AdapterChoices,
        activation: &dyn ActivationOp,
    ) -> Result<Array> {
        if activation.kind() == Activation::SWIGLU && self.outputs.is_multiple_of(2 * GROUP) {
            return self.launch(x, y, choices, true);
        }
        activation.apply(&self.add(x, y, choices)?)
    }
}

/// Lays `[ranks, inputs]` out as `Run` in `shrink.cu`, with zeros past the last input.
fn in_runs(down: &[f32], inputs: usize, run: usize) -> Vec<f32> {
    let (runs, pack) = (inputs.div_ceil(run), run / 8);
    let mut weights = vec![0.0; down.len() / inputs * runs * run];
    for (rank, row) in down.chunks(inputs).enumerate() {
        for (at, part) in row.chunks(pack).enumerate() {
            let octad = (rank / RANK_MULTIPLE * runs + at / 8) * 2 + rank / 8 % 2;
            let lane = rank % 8 * 4 + at % 8 / 2;
            weights[((octad * 2 + at % 2) * 32 + lane) * pack..][..part.len()]
                .copy_from_slice(part);
        }
    }
    weights
}

/// Lays an adapter's `up` out as `[group][step][output][rank]`. Every group takes as many steps, from
/// a rank of its own. Returns those starts, the steps and the weights.
fn grouped(factors: &Factors, outputs: usize, step_ranks: usize) -> (Vec<usize>, usize, Vec<f32>) {
    let all_ranks = factors.scales.len();
    let mut read = vec![(all_ranks, 0); outputs.div_ceil(GROUP)];
    for Span { outputs, ranks, .. } in &factors.spans {
        for (first, end) in &mut read[outputs.start / GROUP..outputs.end.div_ceil(GROUP)] {
            (*first, *end) = (ranks.start.min(*first), ranks.end.max(*end));
        }
    }
    let width = read.iter().map(|&(first, end)| end.saturating_sub(first)).fold(0, usize::max);
    let starts = Vec::from_iter(read.iter().map(|&(first, _)| first.min(all_ranks - width)));
    let mut weights = vec![0.0; read.len() * GROUP * width];
    for Span { outputs, ranks, up } in &factors.spans {
        for (output, row) in outputs.clone().zip(up.chunks(ranks.len())) {
            let group = output / GROUP;
            let first_step = (group * width + ranks.start - starts[group]) / step_ranks;
            for (step, part) in (first_step..).zip(row.chunks(step_ranks)) {
                let at = (step * GROUP + output % GROUP) * step_ranks;
                weights[at..][..step_ranks].copy_from_slice(part);
            }
        }
    }
    (starts, width / step_ranks, weights)
}
