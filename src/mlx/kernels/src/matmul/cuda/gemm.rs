//! The host's side of `gemm.cu`: a kernel for each size of token tile, and the choice of tile.

use std::cell::Cell;

use anyhow::{Context, Result};
use mlx_rs::Array;

use super::weights::{CHUNK_BYTES, Form, Layout, MAX_CHUNKS, STRIP, WIDTH_STEP};
use super::{Product, Stacking};
use crate::Float;
use crate::cuda::wgmma::{self, Operands};
use crate::cuda::{Card, Kernel, Source, TensorBox};

/// How many tokens a tile may have. Only `wgmma` takes those past 128.
const TOKEN_TILES: [usize; 10] = [8, 16, 32, 64, 96, 128, 160, 192, 224, 256];
/// The halves of a block, and the rows of weights in each.
const ROW_TILES: [(usize, usize); 8] =
    [(1, 16), (1, 32), (1, 48), (1, 64), (2, 16), (2, 32), (2, 48), (2, 64)];

/// These are as in `gemm.cu`.
const HALF_THREADS: usize = 128;
const MAX_STAGES: usize = 16;
/// A smaller stage costs more in barriers than it gains in depth.
const STAGE_BYTES: usize = 24 << 10;

/// Only tiles of up to this many tokens leave the memory idle. See `prefetch.cuh`.
const PREFETCH_TOKENS: usize = 32;
/// More would push what was prefetched out of the cache again.
const PREFETCH_BYTES: usize = 24 << 20;

pub struct Gemm {
    layout: Layout,
    card: Card,
    is_bulk: bool,
    is_grouped: bool,
    variants: Vec<Variant>,
    /// One step is mostly as large as the last.
    last_tiling: Cell<Option<(TilingKey, Tiling)>>,
}

/// `variant` is an index. The rest is as `Shape` in `stages.cuh` has it.
#[derive(Clone, Copy)]
struct Tiling {
    variant: usize,
    token_tiles: usize,
    halves: usize,
    rows: usize,
    chunks: usize,
    stages: usize,
    blocks: usize,
}

/// A product's rows, whether it is gated, and the size and count of a stack's tiles.
type TilingKey = (usize, bool, Option<[usize; 2]>);

/// The kernel for one size of token tile.
struct Variant {
    tokens: usize,
    /// A stage has a multiple of this many chunks.
    unrolled: usize,
    /// The shared memory for stages.
    ring_bytes: usize,
    kernel: Kernel<7, 1>,
}

impl Gemm {
    pub fn suits(layout: Layout) -> Result<bool> {
        Ok((layout.float != Float::F32 || !layout.is_packed())
            && layout.inputs.is_multiple_of(WIDTH_STEP)
            && layout.group() >= WIDTH_STEP
            && Card::get()?.arch >= Card::AMPERE)
    }

    pub fn new(layout: Layout, stacking: Stacking) -> Result<Self> {
        let card = Card::get()?;
        let is_bulk = card.is_hopper() && layout.plain_bytes().is_multiple_of(CHUNK_BYTES);
        let is_grouped = stacking != Stacking::None;
        let (variants, last_tiling) = Default::default();
        let mut gemm = Self { layout, card, is_bulk, is_grouped, variants, last_tiling };
        // Larger tiles of a stack would mostly be empty.
        let largest = if gemm.has_wgmma(256) && !is_grouped { 256 } else { 128 };
        for tokens in TOKEN_TILES.into_iter().filter(|&tokens| tokens <= largest) {
            gemm.variants.push(gemm.variant(tokens, stacking)?);
        }
        Ok(gemm)
    }

    /// The smallest tile of a stack that holds these tokens, or else the largest.
    pub fn tile_for(&self, tokens: usize) -> usize {
        let sizes = self.variants.iter().map(|variant| variant.tokens);
        sizes.reduce(|smaller, size| if smaller < tokens { size } else { smaller }).unwrap_or(0)
    }

    /// Whether a block can take gates and what they gate side by side.
    pub fn can_gate(&self, outputs: usize) -> bool {
        outputs.is_multiple_of(2 * STRIP)
    }

    pub fn launch(&self, product: &Product, token_scales: &Array) -> Result<Array> {
        let Product { weights, x, bias, table, is_gated, .. } = *product;
        let key = (product.rows, is_gated, product.tiles.map(|it| [it.size, it.count]));
        let known = self.last_tiling.get().filter(|it| it.0 == key);
        let tiling = known.map_or_else(|| self.tiling(product), |it| Ok(it.1))?;
        self.last_tiling.set(Some((key, tiling)));
        let Tiling { variant, token_tiles, halves, rows, chunks, stages, blocks } = tiling;
        let variant = &self.variants[variant];

        let boxed = |is_mapped: bool, rows: usize| TensorBox {
            rows: if self.is_bulk && is_mapped { rows as u32 } else { 0 },
            chunks: chunks as u32,
        };
        let next = product.next.filter(|_| x.dim(0) as usize <= PREFETCH_TOKENS);
        let next_bytes = next.map_or(0, |next| next.nbytes().min(PREFETCH_BYTES));
        let awaits_table = product.tiles.is_some_and(|tiles| tiles.is_new.take()).into();
        let tile =
            [is_gated.into(), token_tiles, halves, rows, chunks, stages, next_bytes, awaits_table];
        let [y] = variant.kernel.launch_mapped(
            [blocks, 1],
            [&weights.plain, x, &weights.units, bias, token_scales, table, next.unwrap_or(table)],
            [(&product.shape(), self.layout.float.dtype())],
            &[&product.sizes()[..], &tile].concat(),
            [boxed(!self.layout.is_packed(), rows), boxed(!self.is_grouped, variant.tokens)],
        )?;
        Ok(y)
    }

    /// The quickest way to cut the product into tiles.
    fn tiling(&self, product: &Product) -> Result<Tiling> {
        let Product { weights, rows: tokens, is_gated, .. } = *product;
        let token_tiles = |variant: &Variant| match product.tiles {
            Some(tiles) => (tiles.size == variant.tokens).then_some(tiles.count),
            None => (variant.tokens < 2 * tokens.max(8)).then(|| tokens.div_ceil(variant.tokens)),
        };
        let choices =
            self.variants.iter().enumerate().filter_map(|it| Some((it, token_tiles(it.1)?)));
        let choices = choices.flat_map(|((index, variant), token_tiles)| {
            let fits = move |&(halves, rows): &(usize, usize)| {
                let stage = variant.unrolled * self.chunk_bytes(variant.tokens, halves * rows);
                variant.tokens <= halves * HALF_THREADS
                    && (halves == 2 || !is_gated)
                    && 2 * stage_bytes(stage) <= variant.ring_bytes
            };
            ROW_TILES.into_iter().filter(fits).map(move |(halves, rows)| {
                let tiles = token_tiles * weights.outputs.div_ceil(halves * rows);
                (index, variant, token_tiles, halves, rows, tiles)
            })
        });
        let (index, variant, token_tiles, halves, rows, tiles) = choices
            .min_by_key(|&(_, variant, _, halves, rows, tiles)| {
                self.cost(variant.tokens, halves, rows, tiles)
            })
            .context("no tile fits this matmul")?;

        let chunk_bytes = self.chunk_bytes(variant.tokens, halves * rows);
        let wanted = STAGE_BYTES.min(variant.ring_bytes / 4) / chunk_bytes;
        let chunks = 1usize << wanted.clamp(variant.unrolled, MAX_CHUNKS).ilog2();
        let stages = (variant.ring_bytes / stage_bytes(chunks * chunk_bytes)).min(MAX_STAGES);
        // Each block takes as many tiles, but an uneven share of a stack's tiles is empty.
        let most = self.card.multiprocessors;
        let blocks =
            if self.is_grouped { tiles.min(most) } else { tiles.div_ceil(tiles.div_ceil(most)) };
        Ok(Tiling { variant: index, token_tiles, halves, rows, chunks, stages, blocks })
    }

    /// The clock cycles that a chunk of all the tiles takes, as measured on an H100. A tile waits
    /// for its tensor cores or for its loads, and all loads share the cache.
    fn cost(&self, tokens: usize, halves: usize, rows: usize, tiles: usize) -> usize {
        let decoding = if self.layout.is_packed() { 64 } else { 0 };
        let loading = self.chunk_bytes(tokens, halves * rows) / 64;
        let tile = (halves * (2 * tokens + decoding)).max(loading).max(128);
        let most = self.card.multiprocessors;
        tiles.div_ceil(most) * tile + tiles * loading / most / 8
    }

    /// The shared memory that one chunk of a tile takes.
    fn chunk_bytes(&self, tokens: usize, rows: usize) -> usize {
        let plain_rows = if self.layout.is_packed() { 0 } else { rows };
        (tokens + plain_rows) * CHUNK_BYTES + rows / STRIP * self.layout.unit_bytes()
    }

    /// A few tokens wait for packed weights to be decoded, which a warp's own steps overlap better.
    /// They give the same bits as `wgmma`.
    fn has_wgmma(&self, tokens: usize) -> bool {
        let waits = self.layout.is_packed() && tokens <= 16;
        self.card.is_hopper() && self.layout.float != Float::F32 && !waits
    }

    fn variant(&self, tokens: usize, stacking: Stacking) -> Result<Variant> {
        let Self { layout, card, is_bulk, is_grouped, .. } = *self;
        // `Shared`, which is also what a half with fewer than 64 rows reads past its own.
        let tail_bytes =
            (tokens.min(64) * (2 * 64 + 8) * layout.float.bytes() + tokens * 8 + MAX_STAGES * 16)
                .max(8 << 10);
        // With all of the shared memory, no two blocks land on one multiprocessor.
        let shared_bytes = card.shared_bytes;
        let ring_bytes = shared_bytes - tail_bytes;
        let widest = self.chunk_bytes(tokens, 2 * 64);
        let (most_unrolled, least_stages) = match layout.form {
            Form::Floats | Form::Fp8 if tokens <= 32 => (4, 3),
            Form::Floats | Form::Fp8 => (1, 2),
            Form::BlockFp8 => (2, 2),
            _ => (4, 3),
        };
        let fits = |&chunks: &usize| {
            chunks <= most_unrolled && least_stages * stage_bytes(chunks * widest) <= ring_bytes
        };
        let unrolled = [4, 2].into_iter().find(fits).unwrap_or(1);
        let operands = match layout.form {
            Form::Floats => Operands::Panels,
            Form::Fp8 | Form::BlockFp8 => Operands::Fp8Panels,
            _ => Operands::Registers,
        };
        let own = [
            format!("TOKENS = {tokens}, UNROLLED = {unrolled}, TAIL_BYTES = {tail_bytes}"),
            format!("BULK = {is_bulk}, WGMMA = {}", self.has_wgmma(tokens)),
            format!("PREFETCHES = {}", is_bulk && tokens <= PREFETCH_TOKENS),
        ];
        // Threads that copy are more than those that only start bulk copies.
        let loaders = if is_bulk && !is_grouped && tokens <= 192 { 64 } else { HALF_THREADS };
        let kernel = Kernel::new(Source {
            name: "gemm",
            code: &[
                include_str!("../../cuda/tensor_cores.cuh"),
                include_str!("../../cuda/panels.cuh"),
                include_str!("../../cuda/barriers.cuh"),
                &wgmma::function("wgmma", layout.float, operands, tokens),
                include_str!("weights.cuh"),
                include_str!("decode.cuh"),
                include_str!("tokens.cuh"),
                include_str!("stages.cuh"),
                include_str!("prefetch.cuh"),
                include_str!("gemm.cu"),
            ]
            .concat(),
            float: layout.float,
            threads: 2 * HALF_THREADS + loaders,
            constants: &[&layout.constants()[..], &stacking.constants(), &own].concat(),
            takes_maps: true,
            starts_early: true,
            shared_bytes,
            ..Source::default()
        })?;
        Ok(Variant { tokens, unrolled, ring_bytes, kernel })
    }
}

fn stage_bytes(used: usize) -> usize {
    used.next_multiple_of(1 << 10)
}
