use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::{BiasTable, EncoderKernel, EncoderSpec, Prepared, Run, all_queries, pieces};
use crate::attention::cuda::softmax;
use crate::cuda::{Card, Kernel, Source};
use crate::tensor::dims;
use crate::{Backend, Float};

const TILE_KEYS: usize = 64;

/// The sums of wider heads would not fit in registers.
const MAX_HEAD_DIM: usize = 128;

pub(super) struct Flash {
    backend: Backend,
    spec: EncoderSpec,
    bias: Option<BiasTable>,
    /// The kernel needs an array even if there is no bias.
    bias_values: Array,
    prepare: Kernel<2, 1>,
    attend: Kernel<3, 1>,
}

impl Flash {
    pub fn suits(backend: &Backend, spec: EncoderSpec) -> Result<bool> {
        Ok(backend.float() != Float::F32
            && spec.head_dim <= MAX_HEAD_DIM
            && spec.head_dim.is_multiple_of(8)
            && Card::get()?.arch >= Card::AMPERE)
    }

    pub fn new(backend: &Backend, spec: EncoderSpec, bias: Option<BiasTable>) -> Result<Self> {
        let constants = &[
            format!("HEADS = {}", spec.heads),
            format!("USED_DIM = {}", spec.head_dim),
            format!("HEAD_DIM = {}", spec.head_dim.next_multiple_of(16)),
            "VALUE_DIM = HEAD_DIM, QUERY_DIM = HEAD_DIM, SLICE = HEAD_DIM".into(),
            format!("TILE_KEYS = {TILE_KEYS}"),
            format!("FREQUENCIES = {}", spec.frequencies),
            format!("MAX_DISTANCE = {}", bias.as_ref().map_or(0, |bias| bias.max_distance)),
            format!("SCALE = {:e}f", spec.scale()),
        ];
        let base = Source { float: backend.float(), constants, ..Source::default() };
        let code = include_str!("prepare.cu");
        let prepare = Kernel::new(Source { name: "rotate_encoder", code, ..base })?;
        let code = &(softmax::code(backend.float(), TILE_KEYS)? + include_str!("attend.cu"));
        let attend = Source {
            name: "attend_encoder",
            code,
            threads: softmax::THREADS,
            shared_bytes: 2 * softmax::tile_bytes(TILE_KEYS, spec.head_dim, spec.head_dim),
            resident_blocks: 3,
            ..base
        };
        let values = bias.as_ref().map_or(&[0.0][..], |bias| &bias.values);
        let bias_values = backend.vector(values, Dtype::Float32)?;
        Ok(Self {
            backend: backend.clone(),
            spec,
            bias,
            bias_values,
            prepare,
            attend: Kernel::new(attend)?,
        })
    }
}

impl EncoderKernel for Flash {
    /// Applies RoPE, and leaves the layout as it is.
    fn prepare(&self, qkv: &Array, rotations: Option<&Array>) -> Result<Array> {
        let Some(rotations) = rotations else { return Ok(qkv.clone()) };
        let outputs = [(qkv.shape(), qkv.dtype())];
        self.prepare.launch([qkv.dim(0) as usize, 1], [qkv, rotations], outputs).map(|[it]| it)
    }

    fn attend(&self, prepared: &Prepared, runs: &[Run]) -> Result<Array> {
        let words = |Run { queries, keys }| {
            [queries.start, queries.end, keys.start, keys.end].map(|it| it as u32)
        };
        let pieces = pieces(runs, softmax::QUERIES, self.bias.as_ref());
        let pieces: Vec<_> = pieces.into_iter().map(words).collect();
        let table = self.backend.upload(pieces.as_flattened())?;
        let shape = dims([all_queries(runs).len(), self.spec.width()]);
        let (blocks, outputs) =
            ([pieces.len(), self.spec.heads], [(&shape[..], prepared.array.dtype())]);
        self.attend
            .launch(blocks, [&prepared.array, &table, &self.bias_values], outputs)
            .map(|[it]| it)
    }
}
