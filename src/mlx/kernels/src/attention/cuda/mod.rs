//! Two launches a layer: `store.cu` rotates and writes the slab, then `attend.cu` reads it.

mod pieces;
pub mod softmax;

use std::sync::Once;

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype};
use pieces::{LONGEST_SEGMENT, SEGMENTS_A_DOUBLING, SHORTEST_SEGMENT, TileLimits, WANTED_BLOCKS};
use slabserve_core::{BLOCK_TOKENS, BlockCopy, StateKind};

use super::format::hadamard_size;
use super::{Attention, AttentionSpec, AttentionWindow, HeadNorms, checked_pairs};
use crate::batch::PagedRow;
use crate::cuda::{Card, Kernel, Source};
use crate::slab::FENCE;
use crate::tensor::dims;
use crate::{Backend, Batch, Float, KvFormat, Slab, Stateful};

const STORE_WARPS: usize = 8;
/// The most columns of values whose sums a block of `attend.cu` keeps in registers.
const MAX_SLICE: usize = 128;
const PADDING_SLOT: u32 = u32::MAX;

pub struct Paged {
    backend: Backend,
    spec: AttentionSpec,
    window: AttentionWindow,
    store: Kernel<6, 1>,
    attend: Kernel<4, 3>,
    copy: Kernel<3, 1>,
    limits: TileLimits,
    /// The weights of the norms of queries, keys and values, in that order.
    norm_weights: Array,
    sinks: Array,
}

struct Tables {
    slots: Array,
    pieces: Array,
    piece_count: usize,
    partials: usize,
}

impl Paged {
    pub fn new(backend: &Backend, spec: AttentionSpec) -> Result<Self> {
        let float = backend.float();
        let constants = &constants(backend, &spec);
        let base = Source { float, constants, threads: softmax::THREADS, ..Source::default() };

        let code = concat!(include_str!("layout.cuh"), include_str!("store.cu"));
        let threads = 32 * STORE_WARPS;
        let store =
            Kernel::new(Source { name: "store", code, threads, starts_early: true, ..base })?;

        let code = concat!(include_str!("layout.cuh"), include_str!("copy.cu"));
        let copy = Kernel::new(Source { name: "copy_blocks", code, ..base })?;

        let (attend, limits) = match tile_keys(backend, &spec)? {
            Some(keys) => tensor_core_kernel(base, backend, &spec, keys)?,
            None => plain_kernel(base)?,
        };

        // A kernel needs an array even for what it does not use.
        let vector = |values: Option<Vec<f32>>| {
            backend.vector(&values.unwrap_or(vec![0.0; 4]), Dtype::Float32)
        };
        Ok(Self {
            backend: backend.clone(),
            window: backend.window(&spec),
            store,
            attend,
            copy,
            limits,
            norm_weights: vector(spec.head_norms.as_ref().map(
                |HeadNorms { query, key, value, .. }| {
                    [query, key, value.as_deref().unwrap_or_default()].concat()
                },
            ))?,
            sinks: vector(spec.sinks.clone())?,
            spec,
        })
    }

    /// The warning waits for a launch, because a model's dry run logs nothing.
    fn warn_of_plain_kernel(&self) {
        static WARNING: Once = Once::new();
        let (dim, float) = (self.spec.query_dim(), self.backend.float());
        WARNING.call_once(|| {
            tracing::warn!("heads of {dim} in {float:?} take a slow attention kernel on this card");
        });
    }

    fn tables(&self, rows: &[PagedRow], tokens: usize) -> Result<Tables> {
        if !self.limits.splits_keys {
            self.warn_of_plain_kernel();
        }
        let mut slots = Vec::from_iter(rows.iter().flat_map(PagedRow::written_slots));
        slots.resize(tokens, PADDING_SLOT);
        let pieces = pieces::cut(rows, &self.spec, self.window, self.limits);
        Ok(Tables {
            slots: self.backend.upload(&slots)?,
            pieces: self.backend.upload(&pieces.words)?,
            piece_count: pieces.count,
            partials: pieces.partials,
        })
    }
}

impl Stateful for Paged {
    fn kind(&self) -> StateKind {
        self.window.kind()
    }

    fn unit_bytes(&self) -> usize {
        self.backend.block_bytes(&self.spec)
    }

    fn new_slab(&self, blocks: usize) -> Result<Slab> {
        self.backend.slab(
            blocks,
            &dims([blocks, self.unit_bytes() / self.backend.float().bytes()]),
            self.backend.activations(),
        )
    }

    fn copy_blocks(&self, copies: &[BlockCopy], slab: &mut Slab) -> Result<()> {
        let pairs = self.backend.upload(checked_pairs(copies, slab)?.as_flattened())?;
        let blocks = [copies.len(), self.spec.kv_heads];
        let [fence] = self.copy.launch(blocks, [&slab.storage, &pairs, slab.fence()], [FENCE])?;
        slab.fence = Some(fence);
        Ok(())
    }
}

impl Attention for Paged {
    fn apply(
        &self,
        qkv: &Array,
        rotations: &Array,
        batch: &Batch,
        slab: &mut Slab,
    ) -> Result<Array> {
        let AttentionSpec { heads, kv_heads, frequencies, latent, .. } = self.spec;
        let (tokens, [.., width]) = (batch.tokens(), self.spec.columns());
        let (vectors, slices) = (
            heads + 2 * self.spec.stored_heads() + latent.map_or(0, |_| heads),
            kv_heads * self.limits.slices,
        );
        let rows = batch.paged_rows(slab, self.kind())?;
        ensure!(
            qkv.shape() == dims([tokens, width])
                && rotations.shape() == dims([tokens, 2, frequencies]),
            "attention cannot take {:?} with rotations {:?}",
            qkv.shape(),
            rotations.shape()
        );
        let tables = batch
            .tables((slab.pool, heads, kv_heads, self.window, self.limits), || {
                self.tables(rows, tokens)
            })?;
        let [queries, results] =
            [self.spec.query_dim(), self.spec.value_dim()].map(|dim| dims([tokens, heads * dim]));

        // The queries serve as the fence between the two kernels.
        let inputs =
            [qkv, rotations, &self.norm_weights, &tables.slots, &slab.storage, slab.fence()];
        let [queries] = self.store.launch(
            [tokens, vectors.div_ceil(STORE_WARPS)],
            inputs,
            [(&queries, qkv.dtype())],
        )?;

        let partials = dims([tables.partials, slices, partial_words(&self.spec)]);
        let [attended, fence, _] = self.attend.launch(
            [tables.piece_count * slices, 1],
            [&queries, &slab.storage, &tables.pieces, &self.sinks],
            [(&results, qkv.dtype()), FENCE, (&partials, Dtype::Float32)],
        )?;
        slab.fence = Some(fence);
        Ok(attended)
    }
}

fn tensor_core_kernel(
    base: Source,
    backend: &Backend,
    spec: &AttentionSpec,
    keys: usize,
) -> Result<(Kernel<4, 3>, TileLimits)> {
    let shared_bytes = shared_bytes(backend, spec, keys);
    let sizes = [
        format!("TILE_KEYS = {keys}, SLICE = {}, SHARED_BYTES = {shared_bytes}", slice(spec)),
        format!("SHORTEST_SEGMENT = {SHORTEST_SEGMENT}, LONGEST_SEGMENT = {LONGEST_SEGMENT}"),
        format!("SEGMENTS_A_DOUBLING = {SEGMENTS_A_DOUBLING}, FIRST_BLOCKS = {WANTED_BLOCKS}"),
    ];
    let kernel = Kernel::new(Source {
        name: "attend",
        code: &[
            include_str!("layout.cuh"),
            include_str!("piece.cuh"),
            &softmax::code(base.float, keys)?,
            include_str!("tiles.cuh"),
            include_str!("attend.cu"),
        ]
        .concat(),
        constants: &[base.constants, &sizes].concat(),
        starts_early: true,
        shared_bytes,
        resident_blocks: if spec.query_dim() <= 64 { 3 } else { 2 },
        ..base
    })?;
    let (queries, slices) = (softmax::QUERIES, spec.value_dim() / slice(spec));
    Ok((kernel, TileLimits { queries, keys, splits_keys: true, slices }))
}

fn plain_kernel(base: Source) -> Result<(Kernel<4, 3>, TileLimits)> {
    let code = concat!(
        "constexpr int TILE_KEYS = WARP;\n",
        include_str!("layout.cuh"),
        include_str!("piece.cuh"),
        include_str!("attend_plain.cu")
    );
    let kernel = Kernel::new(Source { name: "attend_plain", code, ..base })?;
    Ok((kernel, TileLimits { queries: base.threads / 32, keys: 32, splits_keys: false, slices: 1 }))
}

fn constants(backend: &Backend, spec: &AttentionSpec) -> Vec<String> {
    let window = backend.window(spec);
    let distance = |window: Option<usize>| window.unwrap_or(0).min(i32::MAX as usize);
    vec![
        format!("BLOCK_TOKENS = {BLOCK_TOKENS}"),
        format!("HEADS = {}", spec.heads),
        format!("KV_HEADS = {}", spec.kv_heads),
        format!("STORED_HEADS = {}", spec.stored_heads()),
        format!("HEAD_DIM = {}", spec.head_dim),
        format!("VALUE_DIM = {}", spec.value_dim()),
        format!("LATENT = {}", spec.latent.is_some()),
        format!("SLICES = {}", spec.value_dim() / slice(spec)),
        format!("BITS = {}", backend.kv().format.codes().map_or(0, |codes| codes.bits)),
        format!("IS_FP8 = {}", backend.kv().format == KvFormat::Fp8),
        format!("KEY_HADAMARD = {}", hadamard_size(spec.head_dim)),
        format!("VALUE_HADAMARD = {}", hadamard_size(spec.value_dim())),
        format!("BLOCK_BYTES = {}", backend.block_bytes(spec)),
        format!("FREQUENCIES = {}", spec.frequencies),
        format!("SCALE = {:e}", spec.scale),
        format!("WINDOW = {}", distance(window.size)),
        format!("SINK_BLOCK = {}", distance(window.sink_block)),
        format!("SOFTCAP = {:e}", spec.softcap.unwrap_or(0.0)),
        format!("HAS_SINKS = {}", spec.sinks.is_some()),
        format!("NORMALISES = {}", spec.head_norms.is_some()),
        format!("NORMALISES_VALUES = {}", spec.head_norms.iter().any(|it| it.value.is_some())),
        format!("EPS = {:e}", spec.head_norms.as_ref().map_or(0.0, |norms| norms.eps)),
        format!("PARTIAL_WORDS = {}", partial_words(spec)),
    ]
}

fn partial_words(spec: &AttentionSpec) -> usize {
    slice(spec) + 8
}

/// How many columns of the values one block of `attend.cu` adds up.
fn slice(spec: &AttentionSpec) -> usize {
    let dim = spec.value_dim();
    if dim <= MAX_SLICE { dim } else { hadamard_size(dim) }
}

/// How many keys `attend.cu` takes at a time: the most with which two blocks share a multiprocessor,
/// or else one fits. `None` if it cannot take these heads at all.
fn tile_keys(backend: &Backend, spec: &AttentionSpec) -> Result<Option<usize>> {
    let (card, dim) = (Card::get()?, spec.value_dim());
    let suits = card.arch >= Card::AMPERE
        && backend.float() != Float::F32
        && spec.head_dim.is_multiple_of(16)
        && dim.is_multiple_of(if dim <= MAX_SLICE { 16 } else { softmax::PANEL_WIDTH });
    let choices = [(64, 2), (32, 2), (64, 1), (32, 1), (16, 1)];
    let fits = |&(keys, blocks): &(usize, usize)| {
        suits && shared_bytes(backend, spec, keys) <= card.shared_bytes_of(blocks)
    };
    Ok(choices.into_iter().find(fits).map(|(keys, _)| keys))
}

/// The size of `Shared` in `attend.cu`, and of the codes after it.
fn shared_bytes(backend: &Backend, spec: &AttentionSpec, keys: usize) -> usize {
    let tile = softmax::tile_bytes(keys, spec.head_dim, spec.latent.unwrap_or(slice(spec)));
    let stages = match backend.kv().format.codes() {
        Some(_) => tile + 2 * backend.block_bytes(spec) / spec.kv_heads * (keys / BLOCK_TOKENS),
        None => 2 * tile,
    };
    stages + softmax::QUERIES * partial_words(spec) * size_of::<f32>()
}
