//! Two launches a layer: `store.cu` rotates and writes the slab, then `attend.cu` reads it.

mod pieces;

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype};
use pieces::Grain;
use slabserve_scheduler::BLOCK_TOKENS;

use super::slab::TICKET;
use super::{Attention, AttentionSpec, Slab};
use crate::cuda::{Kernel, Source};
use crate::device::gpu_property;
use crate::tensor::dims;
use crate::{Backend, Batch, Float};

const STORE_WARPS: usize = 8;
const PADDING_SLOT: u32 = u32::MAX;

pub struct Paged {
    backend: Backend,
    spec: AttentionSpec,
    store: Kernel<6, 1>,
    attend: Kernel<4, 3>,
    grain: Grain,
    /// The query's and then the key's.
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
        let shared_bytes = 2 * 4 * 2 * BLOCK_TOKENS * (spec.head_dim + 8) * float.bytes();
        let constants = &constants(&spec, float, shared_bytes);
        let base = Source { float, constants, threads: 128, ..Source::default() };

        let code = concat!(include_str!("layout.cuh"), include_str!("store.cu"));
        let store = Kernel::new(Source { name: "store", code, threads: 32 * STORE_WARPS, ..base })?;

        let on_tensor_cores = float != Float::F32
            && spec.head_dim.is_multiple_of(16)
            && shared_bytes <= shared_limit()?;
        let (attend, grain) = if on_tensor_cores {
            let code = concat!(
                include_str!("layout.cuh"),
                include_str!("piece.cuh"),
                include_str!("tensor_cores.cuh"),
                include_str!("attend.cu")
            );
            let resident_blocks = if spec.head_dim <= 128 { 3 } else { 1 };
            (
                Source { name: "attend", code, shared_bytes, resident_blocks, ..base },
                Grain { queries: 64, splits_keys: true },
            )
        } else {
            let code = concat!(
                include_str!("layout.cuh"),
                include_str!("piece.cuh"),
                include_str!("attend_plain.cu")
            );
            (
                Source { name: "attend_plain", code, ..base },
                Grain { queries: 4, splits_keys: false },
            )
        };

        // A kernel needs an array even for what it does not use.
        let vector = |values: Option<Vec<f32>>| {
            backend.vector(&values.unwrap_or(vec![0.0; 4]), Dtype::Float32)
        };
        Ok(Self {
            backend: backend.clone(),
            store,
            attend: Kernel::new(attend)?,
            grain,
            norm_weights: vector(
                spec.head_norms.as_ref().map(|norms| [&norms.query[..], &norms.key].concat()),
            )?,
            sinks: vector(spec.sinks.clone())?,
            spec,
        })
    }

    fn tables(&self, batch: &Batch) -> Result<Tables> {
        let mut slots = batch.slots();
        slots.resize(batch.tokens(), PADDING_SLOT);
        let pieces = pieces::cut(batch.rows(), &self.spec, self.grain);
        Ok(Tables {
            slots: self.backend.upload(&slots)?,
            pieces: self.backend.upload(&pieces.words)?,
            piece_count: pieces.count,
            // In few sizes, so that one step's buffers fit the next.
            partials: pieces.partials.next_power_of_two(),
        })
    }
}

impl Attention for Paged {
    fn block_bytes(&self) -> usize {
        self.spec.block_elements() * self.backend.float().bytes()
    }

    fn new_slab(&self, blocks: usize) -> Result<Slab> {
        let storage = self
            .backend
            .allocate(&dims([blocks, self.spec.block_elements()]), self.backend.activations())?;
        // A first ticket of another type would make MLX compile the kernel twice.
        let ticket = self.backend.upload(&[0; 4])?;
        Ok(Slab { ticket: Some(ticket), ..Slab::new(storage, blocks)? })
    }

    fn apply(
        &self,
        qkv: &Array,
        rotations: &Array,
        batch: &Batch,
        slab: &mut Slab,
    ) -> Result<Array> {
        let AttentionSpec { heads, kv_heads, head_dim, frequencies, window, .. } = self.spec;
        let (tokens, all_heads) = (batch.tokens(), heads + 2 * kv_heads);
        slab.ensure_holds(batch)?;
        ensure!(
            qkv.shape() == dims([tokens, all_heads * head_dim])
                && rotations.shape() == dims([tokens, 2, frequencies]),
            "attention cannot take {:?} with rotations {:?}",
            qkv.shape(),
            rotations.shape()
        );
        let tables = batch.tables((heads, kv_heads, window, self.grain), || self.tables(batch))?;
        let vectors = (&dims([tokens, heads * head_dim])[..], qkv.dtype());

        // The queries stand for the ticket between the two kernels.
        let inputs =
            [qkv, rotations, &self.norm_weights, &tables.slots, &slab.storage, slab.ticket()];
        let [queries] =
            self.store.launch([tokens, all_heads.div_ceil(STORE_WARPS)], inputs, [vectors])?;

        let partials = dims([tables.partials, kv_heads, partial_words(&self.spec)]);
        let [attended, ticket, _] = self.attend.launch(
            [tables.piece_count * kv_heads, 1],
            [&queries, &slab.storage, &tables.pieces, &self.sinks],
            [vectors, TICKET, (&partials, Dtype::Float32)],
        )?;
        slab.ticket = Some(ticket);
        Ok(attended)
    }
}

fn constants(spec: &AttentionSpec, float: Float, shared_bytes: usize) -> Vec<String> {
    vec![
        format!("BLOCK_TOKENS = {BLOCK_TOKENS}"),
        format!("HEADS = {}", spec.heads),
        format!("KV_HEADS = {}", spec.kv_heads),
        format!("HEAD_DIM = {}", spec.head_dim),
        format!("FREQUENCIES = {}", spec.frequencies),
        format!("SCALE = {:e}", spec.scale),
        format!("WINDOW = {}", spec.window.unwrap_or(0)),
        format!("SOFTCAP = {:e}", spec.softcap.unwrap_or(0.0)),
        format!("HAS_SINKS = {}", spec.sinks.is_some()),
        format!("NORMALISES = {}", spec.head_norms.is_some()),
        format!("EPS = {:e}", spec.head_norms.as_ref().map_or(0.0, |norms| norms.eps)),
        format!("IS_BF16 = {}", float == Float::Bf16),
        format!("SHARED_BYTES = {shared_bytes}"),
        format!("PARTIAL_WORDS = {}", partial_words(spec)),
    ]
}

fn partial_words(spec: &AttentionSpec) -> usize {
    spec.head_dim + 8
}

/// The shared memory that `attend.cu` may use; none on cards without its instructions.
fn shared_limit() -> Result<usize> {
    let version =
        (gpu_property(c"compute_capability_major")?, gpu_property(c"compute_capability_minor")?);
    Ok(match version {
        (..8, _) => 0,
        (8..=10, 0) => 160 << 10,
        _ => 96 << 10,
    })
}
