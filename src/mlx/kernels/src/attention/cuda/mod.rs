//! Two launches a layer: `store.cu` rotates and writes the slab, then `attend.cu` reads it.

mod pieces;

use std::sync::Once;

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype};
use pieces::TileLimits;
use slabserve_core::{BLOCK_TOKENS, BlockCopy, StateKind};

use super::format::hadamard_size;
use super::{Attention, AttentionSpec, AttentionWindow, HeadNorms, checked_pairs};
use crate::batch::PagedRow;
use crate::cuda::{Card, Kernel, Source};
use crate::slab::FENCE;
use crate::tensor::dims;
use crate::{Backend, Batch, Float, Slab, Stateful};

const STORE_WARPS: usize = 8;
const ATTEND_WARPS: usize = 4;
/// The queries that each warp of `attend.cu` takes.
const WARP_QUERIES: usize = 16;
const PADDING_SLOT: u32 = u32::MAX;

pub struct Paged {
    backend: Backend,
    spec: AttentionSpec,
    reach: AttentionWindow,
    store: Kernel<6, 1>,
    attend: Kernel<4, 3>,
    copy: Kernel<3, 1>,
    grain: TileLimits,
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
        let base = Source { float, constants, threads: 32 * ATTEND_WARPS, ..Source::default() };

        let code = concat!(include_str!("layout.cuh"), include_str!("store.cu"));
        let store = Kernel::new(Source { name: "store", code, threads: 32 * STORE_WARPS, ..base })?;

        let code = concat!(include_str!("layout.cuh"), include_str!("copy.cu"));
        let copy = Kernel::new(Source { name: "copy_blocks", code, ..base })?;

        let (attend, grain) = match stage_pages(Card::get()?, float, &spec) {
            Some(pages) => tensor_core_kernel(base, &spec, pages)?,
            None => plain_kernel(base)?,
        };

        // A kernel needs an array even for what it does not use.
        let vector = |values: Option<Vec<f32>>| {
            backend.vector(&values.unwrap_or(vec![0.0; 4]), Dtype::Float32)
        };
        Ok(Self {
            backend: backend.clone(),
            reach: backend.reach(&spec),
            store,
            attend,
            copy,
            grain,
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
        let is_causal = rows.iter().all(|row| row.bidirectional.is_empty());
        ensure!(is_causal, "bidirectional spans need --kernels portable on a GPU");
        if !self.grain.splits_keys {
            self.warn_of_plain_kernel();
        }
        let mut slots = Vec::from_iter(rows.iter().flat_map(PagedRow::written_slots));
        slots.resize(tokens, PADDING_SLOT);
        let pieces = pieces::cut(rows, &self.spec, self.reach, self.grain);
        Ok(Tables {
            slots: self.backend.upload(&slots)?,
            pieces: self.backend.upload(&pieces.words)?,
            piece_count: pieces.count,
            // Rounding up keeps the sizes few, so that one step's buffers fit the next.
            partials: pieces.partials.next_power_of_two(),
        })
    }
}

impl Stateful for Paged {
    fn kind(&self) -> StateKind {
        self.reach.kind()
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
            kv_heads * self.grain.slices,
        );
        let rows = batch.paged_rows(slab, self.kind())?;
        ensure!(
            qkv.shape() == dims([tokens, width])
                && rotations.shape() == dims([tokens, 2, frequencies]),
            "attention cannot take {:?} with rotations {:?}",
            qkv.shape(),
            rotations.shape()
        );
        let tables = batch.tables((slab.pool, heads, kv_heads, self.reach, self.grain), || {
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
    spec: &AttentionSpec,
    pages: usize,
) -> Result<(Kernel<4, 3>, TileLimits)> {
    let shared_bytes = shared_bytes(spec, pages);
    let sizes = [format!("PAGES = {pages}, SHARED_BYTES = {shared_bytes}")];
    let kernel = Kernel::new(Source {
        name: "attend",
        code: concat!(
            include_str!("layout.cuh"),
            include_str!("piece.cuh"),
            include_str!("../../cuda/tensor_cores.cuh"),
            include_str!("softmax.cuh"),
            include_str!("tiles.cuh"),
            include_str!("attend.cu")
        ),
        constants: &[base.constants, &sizes].concat(),
        shared_bytes,
        resident_blocks: if spec.query_dim() <= 128 { 3 } else { 1 },
        ..base
    })?;
    let (queries, slices) = (ATTEND_WARPS * WARP_QUERIES, spec.value_dim() / slice(spec));
    Ok((kernel, TileLimits { queries, splits_keys: true, slices }))
}

fn plain_kernel(base: Source) -> Result<(Kernel<4, 3>, TileLimits)> {
    let code = concat!(
        include_str!("layout.cuh"),
        include_str!("piece.cuh"),
        include_str!("attend_plain.cu")
    );
    let kernel = Kernel::new(Source { name: "attend_plain", code, ..base })?;
    Ok((kernel, TileLimits { queries: ATTEND_WARPS, splits_keys: false, slices: 1 }))
}

fn constants(backend: &Backend, spec: &AttentionSpec) -> Vec<String> {
    let (float, reach) = (backend.float(), backend.reach(spec));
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
        format!("KEY_HADAMARD = {}", hadamard_size(spec.head_dim)),
        format!("VALUE_HADAMARD = {}", hadamard_size(spec.value_dim())),
        format!("BLOCK_BYTES = {}", backend.block_bytes(spec)),
        format!("FREQUENCIES = {}", spec.frequencies),
        format!("SCALE = {:e}", spec.scale),
        format!("WINDOW = {}", distance(reach.window)),
        format!("SINK_BLOCK = {}", distance(reach.sink_block)),
        format!("SOFTCAP = {:e}", spec.softcap.unwrap_or(0.0)),
        format!("HAS_SINKS = {}", spec.sinks.is_some()),
        format!("NORMALISES = {}", spec.head_norms.is_some()),
        format!("NORMALISES_VALUES = {}", spec.head_norms.iter().any(|it| it.value.is_some())),
        format!("EPS = {:e}", spec.head_norms.as_ref().map_or(0.0, |norms| norms.eps)),
        format!("IS_BF16 = {}", float == Float::Bf16),
        format!("PARTIAL_WORDS = {}", partial_words(spec)),
    ]
}

fn partial_words(spec: &AttentionSpec) -> usize {
    slice(spec) + 8
}

/// How many columns of the values one block of `attend.cu` adds up.
fn slice(spec: &AttentionSpec) -> usize {
    spec.latent.map_or(spec.head_dim, hadamard_size)
}

/// How many pages `attend.cu` loads at a time: one for each warp if they fit the card's shared
/// memory, or else half as many. `None` if it cannot take these heads at all.
fn stage_pages(card: Card, float: Float, spec: &AttentionSpec) -> Option<usize> {
    let suits = card.arch >= Card::AMPERE
        && float != Float::F32
        && spec.head_dim.is_multiple_of(16)
        && spec.value_dim().is_multiple_of(16);
    let fits = |&pages: &usize| suits && shared_bytes(spec, pages) <= card.shared_bytes;
    [ATTEND_WARPS, ATTEND_WARPS / 2].into_iter().find(fits)
}

/// The size of `Shared` in `attend.cu`: two stages of padded pages, which the warps' partial
/// results later replace.
fn shared_bytes(spec: &AttentionSpec, pages: usize) -> usize {
    let page = BLOCK_TOKENS * (spec.head_dim + spec.value_dim() + 16) * size_of::<u16>();
    (2 * pages * page).max(ATTEND_WARPS * WARP_QUERIES * partial_words(spec) * size_of::<f32>())
}
