//! Cuts a batch's attention into pieces of similar cost, so that they fill the card.

use std::cmp::Reverse;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use slabserve_core::BLOCK_TOKENS;

use crate::AttentionSpec;
use crate::attention::AttentionWindow;
use crate::batch::PagedRow;

/// About as many thread blocks as a large GPU runs at once.
const WANTED_BLOCKS: usize = 400;
/// A split ends where the kernel's tile of keys does.
const TILE_KEYS: usize = 64;
const MAX_SPLITS: usize = 64;

/// How much work a kernel can take in one thread block.
#[derive(Clone, Copy, PartialEq)]
pub struct TileLimits {
    pub queries: usize,
    pub splits_keys: bool,
    /// How many thread blocks share the columns of one KV head's values.
    pub slices: usize,
}

/// Some queries of one row against some of its keys. `piece.cuh` has the same fields.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
struct Piece {
    first_query: u32,
    queries: u32,
    token_of_position_zero: i32,
    /// Where the row's table would start if no block had left the window.
    blocks_at: i32,
    first_key: u32,
    end_key: u32,
    /// Splits have the same queries; each leaves a partial result for each of them.
    split: u32,
    splits: u32,
    partials_at: u32,
    counters_at: u32,
    /// The keys before this are read from the sink block (StreamingLLM's attention sink).
    sink_end: u32,
    sink_block_id: u32,
}

pub struct Pieces {
    /// The pieces, costliest first; then the block tables and counters that they point to.
    pub words: Vec<u32>,
    pub count: usize,
    /// The number of partial results for each slice of each KV head.
    pub partials: usize,
}

pub fn cut(
    rows: &[PagedRow],
    spec: &AttentionSpec,
    reach: AttentionWindow,
    grain: TileLimits,
) -> Pieces {
    let (group, slices) = (spec.group(), spec.kv_heads * grain.slices);
    let reads_sink_block = |queries: &Range<usize>| reach.reads_sink_block(queries.start / group);
    let keys_of = |queries: &Range<usize>| {
        let first = reach.first_visible(queries.start / group) / BLOCK_TOKENS;
        (first - usize::from(reads_sink_block(queries))) * BLOCK_TOKENS
            ..(queries.end - 1) / group + 1
    };
    let tiles_of = |row: &PagedRow| {
        let (start, end) = (row.positions.start * group, row.positions.end * group);
        (start..end).step_by(grain.queries).map(move |first| first..end.min(first + grain.queries))
    };
    let all_keys: usize = rows.iter().flat_map(tiles_of).map(|tile| keys_of(&tile).len()).sum();
    let fair_share = all_keys * slices / WANTED_BLOCKS;

    let (mut pieces, mut tail, mut partials) = (Vec::new(), Vec::new(), 0);
    for row in rows {
        let blocks_at = tail.len() as i32 - row.first_block as i32;
        tail.extend(&row.blocks);
        for queries in tiles_of(row) {
            let keys = keys_of(&queries);
            let sink_block =
                reads_sink_block(&queries).then(|| (keys.start + BLOCK_TOKENS, row.block(0)));
            let (sink_end, sink_block_id) = sink_block.unwrap_or_default();
            // A split must read much more than the partial results that it writes.
            let least =
                (2 * TILE_KEYS).max(16 * queries.len()).max(keys.len().div_ceil(MAX_SPLITS));
            let wanted =
                if grain.splits_keys { keys.len().div_ceil(fair_share.max(least)) } else { 1 };
            let length = keys.len().div_ceil(wanted).next_multiple_of(TILE_KEYS);
            let splits = keys.len().div_ceil(length);
            pieces.extend(keys.clone().step_by(length).zip(0..).map(|(first_key, split)| Piece {
                first_query: queries.start as u32,
                queries: queries.len() as u32,
                token_of_position_zero: row.offset as i32 - row.positions.start as i32,
                blocks_at,
                first_key: first_key as u32,
                end_key: keys.end.min(first_key + length) as u32,
                split,
                splits: splits as u32,
                partials_at: partials as u32,
                counters_at: tail.len() as u32,
                sink_end: sink_end as u32,
                sink_block_id,
            }));
            if splits > 1 {
                partials += splits * queries.len();
                tail.resize(tail.len() + slices, 0);
            }
        }
    }

    pieces.sort_by_key(|piece| Reverse(piece.end_key - piece.first_key));
    let tail_at = (size_of_val(&pieces[..]) / size_of::<u32>()) as u32;
    for piece in &mut pieces {
        piece.blocks_at += tail_at as i32;
        piece.counters_at += tail_at;
    }
    Pieces {
        words: [bytemuck::cast_slice(&pieces), &tail[..]].concat(),
        count: pieces.len(),
        partials,
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn pieces_cover_each_visible_key_of_each_query_once() {
        let mut split_pieces = 0;
        for seed in 0..200 {
            let mut rng = SmallRng::seed_from_u64(seed);
            let (group, kv_heads) = (rng.random_range(1..20), rng.random_range(1..9));
            let window = rng.random_bool(0.3).then(|| rng.random_range(1..3000));
            let reach = AttentionWindow::new(
                window,
                rng.random_bool(0.3).then(|| rng.random_range(1..3000)),
            );
            let spec = AttentionSpec::plain(group * kv_heads, kv_heads, 64);
            let mut rows: Vec<PagedRow> = Vec::new();
            for id in 0..rng.random_range(1..6) {
                let (start, count) =
                    (rng.random_range(0..20_000), [1, 3, 70][rng.random_range(0..3)]);
                let offset = rows.iter().map(|row| row.positions.len()).sum();
                let blocks = vec![id; usize::div_ceil(start + count, BLOCK_TOKENS)];
                rows.push(PagedRow {
                    offset,
                    positions: start..start + count,
                    first_block: 0,
                    sink_block: None,
                    bidirectional: Vec::new(),
                    blocks,
                });
            }

            let Pieces { words, count, partials } =
                cut(&rows, &spec, reach, TileLimits { queries: 64, splits_keys: true, slices: 1 });
            let (mut seen, mut written) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
            for piece in bytemuck::cast_slice::<_, Piece>(&words[..count * size_of::<Piece>() / 4])
            {
                let row = words[piece.blocks_at as usize] as usize;
                let has_sink_block = reach.reads_sink_block(piece.first_query as usize / group);
                assert!(
                    !has_sink_block || piece.split > 0 || piece.sink_end == piece.first_key + 16
                );
                for query in 0..piece.queries {
                    let number = (piece.first_query + query) as usize;
                    assert!(piece.sink_end as usize <= reach.first_visible(number / group));
                    seen.entry((row, number)).or_default().push((piece.first_key, piece.end_key));
                    let token = piece.token_of_position_zero + (number / group) as i32;
                    assert_eq!(token as usize, rows[row].token(number / group));
                    let partial = piece.partials_at + piece.split * piece.queries + query;
                    assert!(
                        piece.splits == 1
                            || (partial as usize) < partials && written.insert(partial)
                    );
                }
                split_pieces += usize::from(piece.splits > 1);
            }
            assert_eq!(
                seen.len(),
                rows.iter().map(|row| row.positions.len() * group).sum::<usize>()
            );
            for ((row, number), mut runs) in seen {
                runs.sort_unstable();
                let (first, end) = (runs[0].0 as usize, runs[runs.len() - 1].1 as usize);
                assert!(runs.windows(2).all(|pair| pair[0].1 == pair[1].0), "seed {seed}");
                assert!(first <= reach.first_visible(number / group), "seed {seed}");
                assert!(number / group < end && end <= rows[row].positions.end, "seed {seed}");
            }
        }
        assert!(split_pieces > 0);
    }
}
