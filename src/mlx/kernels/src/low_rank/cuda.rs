//! One launch serves every adapter and both matmuls, because a step is bound by the host.

use anyhow::{Result, ensure};
use mlx_rs::Array;

use super::choices::tiles;
use super::{AdapterChoices, Factors, LoraKernel, Span, on_device};
use crate::Backend;
use crate::cuda::{Kernel, Source};

/// Ranks are padded to a multiple of this, so that a row of `up` is whole 16-byte loads.
pub const RANK_MULTIPLE: usize = 8;

/// The most ranks of one adapter in one fused matmul. Their sums must fit in shared memory.
const MAX_RANKS: usize = 2048;
const THREADS: usize = 512;
/// These sizes match `Tile` and `Adapter` in `cuda.cu`.
const TILE: usize = 4;
const TILE_WORDS: usize = 2 + TILE;
const ADAPTER_WORDS: usize = 6;

/// About as many thread blocks as a large GPU runs at once. Below this, each token gets a block and
/// its outputs are split among more, although each of those repeats the first matmul.
const BLOCKS: usize = 128;

pub struct OneLaunch {
    backend: Backend,
    kernel: Kernel<6, 1>,
    down: Array,
    up: Array,
    index: Array,
    outputs: usize,
}

impl OneLaunch {
    pub fn load(backend: &Backend, [outputs, inputs]: [usize; 2], all: &[Factors]) -> Result<Self> {
        let (mut downs, mut ups) = (Vec::new(), Vec::new());
        let mut index = vec![0; all.len() * ADAPTER_WORDS];
        for (adapter, Factors { down, scales, spans }) in all.iter().enumerate() {
            let Some(stride) = spans.iter().map(|span| span.ranks.len()).max() else { continue };
            let (ranks, first_up, first_span) = (scales.len(), ups.len(), index.len());
            ensure!(ranks <= MAX_RANKS, "an adapter's ranks in one matrix exceed {MAX_RANKS}");
            ups.resize(first_up + outputs * stride, 0.0);
            index.resize(first_span + outputs, 0);
            for Span { outputs, ranks, up } in spans {
                for (output, row) in outputs.clone().zip(up.chunks(ranks.len())) {
                    ups[first_up + output * stride..][..row.len()].copy_from_slice(row);
                    index[first_span + output] = (ranks.start << 16 | ranks.len()) as u32;
                }
            }
            let header = [ranks, downs.len() / inputs, first_up, stride, first_span, index.len()];
            for (word, value) in index[adapter * ADAPTER_WORDS..].iter_mut().zip(header) {
                *word = value.try_into()?;
            }
            index.extend(scales.iter().map(|scale| scale.to_bits()));
            downs.extend(down);
        }
        ensure!(!ups.is_empty(), "no adapter updates this matrix");
        let ranks = all.iter().map(|it| it.scales.len()).fold(0, usize::max).next_power_of_two();
        let kernel = Kernel::new(Source {
            name: "low_rank",
            code: include_str!("cuda.cu"),
            float: backend.float(),
            threads: THREADS,
            constants: &[
                format!("INPUTS = {inputs}"),
                format!("OUTPUTS = {outputs}"),
                format!("ADAPTERS = {}u", all.len()),
                format!("MOST_RANKS = {ranks}"),
                format!("TILE = {TILE}"),
            ],
            ..Source::default()
        })?;
        let index = backend.upload(&index)?;
        index.eval()?;
        let (down, up) = (on_device(backend, &downs, inputs)?, on_device(backend, &ups, outputs)?);
        Ok(Self { backend: backend.clone(), kernel, down, up, index, outputs })
    }
}

impl LoraKernel for OneLaunch {
    fn add(&self, x: &Array, y: &Array, choices: &AdapterChoices) -> Result<Array> {
        let table = &choices.tables(|| {
            let mut words = Vec::new();
            let size = choices.tokens().div_ceil(BLOCKS).min(TILE);
            for (adapter, tokens) in tiles(choices.groups(), size) {
                words.extend([adapter.map_or(u32::MAX, |it| it as u32), tokens.len() as u32]);
                words.extend(tokens.iter().cycle().take(TILE));
            }
            Ok(vec![self.backend.upload(&words)?])
        })?[0];
        let tiles = table.size() / TILE_WORDS;
        let splits = (BLOCKS / tiles).clamp(1, self.outputs.div_ceil(THREADS));
        let inputs = [x, y, &self.down, &self.up, &self.index, table];
        self.kernel.launch([tiles, splits], inputs, [(y.shape(), y.dtype())]).map(|[sum]| sum)
    }
}
