//! Paged attention for short rows. Each query's keys are cut into pieces, which are attended side by
//! side and then merged.

use std::ops::Range;

use anyhow::Result;
use mlx_rs::{Array, Dtype};
use slabserve_core::BLOCK_TOKENS;

use crate::attention::AttentionWindow;
use crate::batch::PagedRow;
use crate::metal::{Kernel, LANES, Source, float_table, table};
use crate::tensor::dims;
use crate::{AttentionSpec, Backend, Slab};

const ATTEND: Source<5, 1> = Source {
    name: "paged_attention",
    header: include_str!("codes.metal"),
    body: include_str!("attend.metal"),
    inputs: ["queries", "settings", "pieces", "blocks", "slab"],
    outputs: ["partial"],
};

const MERGE: Source<3, 1> = Source {
    name: "paged_attention_merge",
    header: "",
    body: include_str!("merge.metal"),
    inputs: ["partial", "settings", "first_pieces"],
    outputs: ["output"],
};

/// A step's keys are cut into about this many pieces, so that a lone query still fills the GPU.
const PIECES_IN_STEP: usize = 128;
const MIN_PIECE_KEYS: usize = 32;

/// How many floats a lane may keep for the heads of its unit.
const LANE_FLOATS: usize = 64;

pub struct Decode {
    /// Its check covers `merge` too.
    pub attend: Kernel<5, 1>,
    merge: Kernel<3, 1>,
    /// The scale, the cap and any sinks.
    settings: Array,
}

pub struct Pieces {
    count: usize,
    queries: usize,
    /// For each piece: its token, where its query's blocks begin, and its first and end key.
    pieces: Array,
    blocks: Array,
    /// For each query, and one more.
    first_pieces: Array,
}

impl Decode {
    pub fn new(backend: &Backend, spec: &AttentionSpec) -> Result<Self> {
        let mut sizes = super::sizes(backend, spec);
        sizes.extend([
            ("KV_HEADS", spec.kv_heads),
            ("TILE", tile(spec)),
            ("BLOCK_TOKENS", BLOCK_TOKENS),
            ("IS_CAPPED", spec.softcap.is_some().into()),
            ("HAS_SINKS", spec.sinks.is_some().into()),
        ]);
        let mut settings = vec![spec.scale, spec.softcap.unwrap_or(0.0)];
        settings.extend(spec.sinks.iter().flatten());
        Ok(Self {
            attend: Kernel::new(backend, ATTEND, &[], &sizes)?,
            merge: Kernel::new(backend, MERGE, &[], &sizes)?,
            settings: float_table(backend, settings)?,
        })
    }

    /// Returns `[the pieces' queries, heads * value_dim]`.
    pub fn apply(
        &self,
        spec: &AttentionSpec,
        queries: &Array,
        pieces: &Pieces,
        slab: &Slab,
    ) -> Result<Array> {
        let (heads, value_dim) = (spec.heads, spec.value_dim());
        let [partial] = self.attend.launch(
            [heads / tile(spec), pieces.count],
            [queries, &self.settings, &pieces.pieces, &pieces.blocks, &slab.storage],
            [(&dims([pieces.count, heads, value_dim + 2]), Dtype::Float32)],
        )?;
        let [attended] = self.merge.launch(
            [heads * value_dim.div_ceil(LANES), pieces.queries],
            [&partial, &self.settings, &pieces.first_pieces],
            [(&dims([pieces.queries, heads * value_dim]), queries.dtype())],
        )?;
        Ok(attended)
    }
}

/// How many of a KV head's queries one unit takes, so that it reads each key once for all of them.
fn tile(spec: &AttentionSpec) -> usize {
    let floats = spec.query_dim().div_ceil(LANES) + spec.value_dim().div_ceil(LANES);
    (1..=LANE_FLOATS / floats).rfind(|&heads| spec.group().is_multiple_of(heads)).unwrap_or(1)
}

impl Pieces {
    pub fn new(backend: &Backend, window: AttentionWindow, rows: &[&PagedRow]) -> Result<Self> {
        let queries = rows.iter().flat_map(|&row| row.positions.clone().map(move |it| (row, it)));
        let queries = Vec::from_iter(queries.map(|(row, at)| (row, at, visible(window, row, at))));
        let keys: usize = queries.iter().flat_map(|(.., runs)| runs).map(Range::len).sum();
        let size = keys.div_ceil(PIECES_IN_STEP).max(MIN_PIECE_KEYS);

        let (mut pieces, mut blocks, mut first_pieces) = (vec![], vec![], vec![0]);
        for (row, position, runs) in &queries {
            for run in runs.iter().filter(|run| !run.is_empty()) {
                let skipped = run.start - run.start % BLOCK_TOKENS;
                for first in run.clone().step_by(size) {
                    let end = run.end.min(first + size);
                    let piece =
                        [row.token(*position), blocks.len(), first - skipped, end - skipped];
                    pieces.push(piece.map(|it| it as u32));
                }
                let indices = run.start / BLOCK_TOKENS..run.end.div_ceil(BLOCK_TOKENS);
                blocks.extend(indices.map(|index| row.block(index)));
            }
            first_pieces.push(pieces.len() as u32);
        }
        Ok(Self {
            count: pieces.len(),
            queries: queries.len(),
            pieces: table(backend, pieces.concat())?,
            blocks: table(backend, blocks)?,
            first_pieces: table(backend, first_pieces)?,
        })
    }
}

/// The keys that a query sees: any of a sink block, and then those of its window.
fn visible(window: AttentionWindow, row: &PagedRow, position: usize) -> [Range<usize>; 2] {
    let end = row.last_visible(position) + 1;
    let sink_end = window.sink_block.map_or(0, |_| end.min(BLOCK_TOKENS));
    let in_sink_block = window.of_first_block().first_visible(position)..sink_end;
    [in_sink_block, window.first_visible(position).max(sink_end)..end]
}
