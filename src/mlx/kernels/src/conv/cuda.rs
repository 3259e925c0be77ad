use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::{ConvForm, ConvKernel, ConvSpec, MAX_TAPS};
use crate::batch::RecurrentRow;
use crate::cuda::{Kernel, Source};
use crate::slab::FENCE;
use crate::tensor::dims;
use crate::{Backend, Batch, Slab};

const THREADS: usize = 256;
const TILE_TOKENS: usize = MAX_TAPS;

pub struct Tiles {
    backend: Backend,
    kernel: Kernel<6, 2>,
    weights: Array,
    bias: Array,
}

/// `[tiles, 12]`: a row, and the first of its tokens that the tile takes.
struct Table(Array);

impl Tiles {
    pub fn new(backend: &Backend, spec: &ConvSpec) -> Result<Self> {
        let kernel = Kernel::new(Source {
            name: "conv",
            code: include_str!("cuda.cu"),
            float: backend.float(),
            threads: THREADS,
            constants: &[
                format!("CHANNELS = {}", spec.channels),
                format!("TAPS = {}", spec.taps()),
                format!("DRAFT_ROOM = {}", backend.draft_room),
                format!("GATED = {}", spec.form == ConvForm::Gated),
                format!("TILE_TOKENS = {TILE_TOKENS}"),
            ],
            takes_width: true,
            starts_early: true,
            ..Source::default()
        })?;
        let (weights, bias) = (
            backend.vector(&spec.weights, Dtype::Float32)?,
            backend.vector(&spec.bias, Dtype::Float32)?,
        );
        Ok(Self { backend: backend.clone(), kernel, weights, bias })
    }

    fn table(&self, rows: &[RecurrentRow]) -> Result<Table> {
        let mut words = Vec::new();
        for row in rows {
            for first in (0..row.tokens.len() as u32).step_by(TILE_TOKENS) {
                words.extend(row.words().into_iter().chain([first, 0, 0, 0]));
            }
        }
        Ok(Table(self.backend.upload(&words)?.reshape(&[-1, 12])?))
    }
}

impl ConvKernel for Tiles {
    fn apply(&self, input: &Array, batch: &Batch, slab: &mut Slab) -> Result<Array> {
        let (rows, channels) =
            (batch.recurrent_rows(slab, self.backend.draft_room)?, self.bias.size());
        let Table(tiles) = &*batch.tables((), || self.table(rows))?;
        let [output, fence] = self.kernel.launch(
            [tiles.dim(0) as usize, channels.div_ceil(THREADS)],
            [input, &self.weights, &self.bias, tiles, &slab.storage, slab.fence()],
            [(&dims([batch.tokens(), channels]), input.dtype()), FENCE],
        )?;
        slab.fence = Some(fence);
        Ok(output)
    }
}
