use anyhow::Result;
use mlx_rs::Array;

use super::{PatchKernel, PatchSpec, Prepared, Run, all_queries, pieces};
use crate::attention::cuda::softmax;
use crate::cuda::{Card, Kernel, Source};
use crate::tensor::dims;
use crate::{Backend, Float};

const TILE_KEYS: usize = 64;

/// The sums of wider heads would not fit in registers.
const MAX_HEAD_DIM: usize = 128;

pub struct Flash {
    backend: Backend,
    spec: PatchSpec,
    prepare: Kernel<2, 1>,
    attend: Kernel<2, 1>,
}

impl Flash {
    pub fn suits(backend: &Backend, spec: PatchSpec) -> Result<bool> {
        Ok(backend.float() != Float::F32
            && spec.head_dim <= MAX_HEAD_DIM
            && spec.head_dim.is_multiple_of(8)
            && Card::get()?.arch >= Card::AMPERE)
    }

    pub fn new(backend: &Backend, spec: PatchSpec) -> Result<Self> {
        let constants = &[
            format!("HEADS = {}", spec.heads),
            format!("USED_DIM = {}", spec.head_dim),
            format!("HEAD_DIM = {}", spec.head_dim.next_multiple_of(16)),
            "VALUE_DIM = HEAD_DIM, QUERY_DIM = HEAD_DIM, SLICE = HEAD_DIM".into(),
            format!("TILE_KEYS = {TILE_KEYS}"),
            format!("FREQUENCIES = {}", spec.frequencies),
            format!("SCALE = {:e}f", spec.scale()),
        ];
        let base = Source { float: backend.float(), constants, ..Source::default() };
        let code = include_str!("prepare.cu");
        let prepare = Kernel::new(Source { name: "rotate_patches", code, ..base })?;
        let code = &(softmax::code(backend.float(), TILE_KEYS)? + include_str!("attend.cu"));
        let attend = Source {
            name: "attend_patches",
            code,
            threads: softmax::THREADS,
            shared_bytes: 2 * softmax::tile_bytes(TILE_KEYS, spec.head_dim, spec.head_dim),
            resident_blocks: 3,
            ..base
        };
        Ok(Self { backend: backend.clone(), spec, prepare, attend: Kernel::new(attend)? })
    }
}

impl PatchKernel for Flash {
    /// Applies RoPE, and leaves the layout as it is.
    fn prepare(&self, qkv: &Array, rotations: &Array) -> Result<Array> {
        let outputs = [(qkv.shape(), qkv.dtype())];
        self.prepare.launch([qkv.dim(0) as usize, 1], [qkv, rotations], outputs).map(|[it]| it)
    }

    fn attend(&self, prepared: &Prepared, runs: &[Run]) -> Result<Array> {
        let words = |Run { queries, keys }| {
            [queries.start, queries.end, keys.start, keys.end].map(|it| it as u32)
        };
        let pieces: Vec<_> = pieces(runs, softmax::QUERIES).map(words).collect();
        let table = self.backend.upload(pieces.as_flattened())?;
        let shape = dims([all_queries(runs).len(), self.spec.width()]);
        let (blocks, outputs) =
            ([pieces.len(), self.spec.heads], [(&shape[..], prepared.array.dtype())]);
        self.attend.launch(blocks, [&prepared.array, &table], outputs).map(|[it]| it)
    }
}
