//! Cuts a batch's attention into pieces of similar cost, so that they fill the card.

use std::cmp::Reverse;
use std::iter::once;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use slabserve_core::BLOCK_TOKENS;

use crate::AttentionSpec;
use crate::attention::AttentionWindow;
use crate::batch::PagedRow;

/// About as many thread blocks as a large GPU runs at once.
pub const WANTED_BLOCKS: usize = 264;

/// No more tiles are split once their partial results, of about 500 bytes each, are this many.
const MOST_PARTIALS: usize = 1 << 18;

/// Segments are short at first, so that a lone short context fills the card, and longer later, so
/// that a long one has few to merge.
pub const SHORTEST_SEGMENT: usize = 128;
pub const LONGEST_SEGMENT: usize = 1024;
pub const SEGMENTS_A_DOUBLING: usize = 4;

/// How much work a kernel can take in one thread block.
#[derive(Clone, Copy, PartialEq)]
pub struct TileLimits {
    pub queries: usize,
    /// The keys that it takes at a time.
    pub keys: usize,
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
    /// No block before this key is read, but for the sink block (StreamingLLM's attention sink).
    window_start: u32,
    /// Also stands in for blocks that are not read.
    sink_block: u32,
    /// Where the bidirectional span that holds the queries ends, or zero.
    span_end: u32,
    unused: [u32; 3],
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
    window: AttentionWindow,
    limits: TileLimits,
) -> Pieces {
    let (group, slices) = (spec.group(), spec.kv_heads * limits.slices);
    let keys_of = |row: &PagedRow, queries: &Range<usize>| {
        window.first_visible(queries.start / group) / BLOCK_TOKENS * BLOCK_TOKENS
            ..row.last_visible((queries.end - 1) / group) + 1
    };
    let of_row =
        |row| query_tiles(row, group, limits.queries).map(move |it| keys_of(row, &it).len());
    let all_keys: usize = rows.iter().flat_map(of_row).sum();
    let fair_share = all_keys * slices / WANTED_BLOCKS;

    let (mut pieces, mut tail, mut partials) = (Vec::new(), Vec::new(), 0);
    for row in rows {
        let blocks_at = tail.len() as i32 - row.first_block as i32;
        tail.extend(&row.blocks);
        for queries in query_tiles(row, group, limits.queries) {
            let keys = keys_of(row, &queries);
            let is_in_span =
                row.bidirectional.iter().any(|it| it.contains(&(queries.start / group)));
            let reads_sink = window.reads_sink_block(queries.start / group);
            // A split must read much more than the partial results that it writes.
            let may_split = limits.splits_keys && partials * slices < MOST_PARTIALS;
            let share = if may_split { fair_share.max(16 * queries.len()) } else { keys.end };
            let splits = split(keys.start / limits.keys * limits.keys..keys.end, reads_sink, share);
            pieces.extend(splits.iter().zip(0..).map(|(own, split)| Piece {
                first_query: queries.start as u32,
                queries: queries.len() as u32,
                token_of_position_zero: row.offset as i32 - row.positions.start as i32,
                blocks_at,
                first_key: own.start as u32,
                end_key: own.end as u32,
                split,
                splits: splits.len() as u32,
                partials_at: partials as u32,
                counters_at: tail.len() as u32,
                window_start: keys.start as u32,
                sink_block: if reads_sink { row.block(0) } else { row.blocks[0] },
                span_end: if is_in_span { keys.end as u32 } else { 0 },
                unused: [0; 3],
            }));
            if splits.len() > 1 {
                partials += splits.len() * queries.len();
                tail.resize(tail.len() + slices, 0);
            }
        }
    }

    pieces.sort_by_key(|piece| Reverse(piece.end_key - piece.first_key.max(piece.window_start)));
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

/// Cuts a row's queries into tiles, each wholly inside or outside a bidirectional span.
fn query_tiles(row: &PagedRow, group: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    let edges = row.bidirectional.iter().flat_map(|span| [span.start, span.end]);
    let starts = once(row.positions.start).chain(edges.clone());
    starts.zip(edges.chain([row.positions.end])).flat_map(move |(start, end)| {
        let end = end * group;
        (start * group..end).step_by(size).map(move |first| first..end.min(first + size))
    })
}

/// Segments must be merged from first to last. So the first split takes as many as make its `share`
/// of keys, and each later split takes one.
fn split(keys: Range<usize>, reads_sink: bool, share: usize) -> Vec<Range<usize>> {
    let end_after = |key: usize| segment_end(key).min(keys.end);
    let first = if reads_sink { 0 } else { keys.start }..end_after(keys.start + share);
    let next = |last: &Range<usize>| (last.end < keys.end).then(|| last.end..end_after(last.end));
    std::iter::successors(Some(first), next).collect()
}

/// Where the segment that holds this key ends.
fn segment_end(key: usize) -> usize {
    let length = (1 << key.max(1).ilog2()) / SEGMENTS_A_DOUBLING;
    (key + 1).next_multiple_of(length.clamp(SHORTEST_SEGMENT, LONGEST_SEGMENT))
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
            let window = AttentionWindow::new(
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
                let has_image = count > 50 && rng.random();
                rows.push(PagedRow {
                    offset,
                    positions: start..start + count,
                    first_block: 0,
                    sink_block: None,
                    bidirectional: Vec::from_iter(has_image.then_some(start + 9..start + 50)),
                    blocks,
                });
            }

            let Pieces { words, count, partials } = cut(
                &rows,
                &spec,
                window,
                TileLimits { queries: 64, keys: 64, splits_keys: true, slices: 1 },
            );
            let (mut seen, mut written) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
            for piece in bytemuck::cast_slice::<_, Piece>(&words[..count * size_of::<Piece>() / 4])
            {
                let row = words[piece.blocks_at as usize] as usize;
                let has_sink_block = window.reads_sink_block(piece.first_query as usize / group);
                let [first, end] = [piece.first_key, piece.end_key].map(|key| key as usize);
                assert!(!has_sink_block || piece.split > 0 || first == 0);
                assert!(first.is_multiple_of(64), "seed {seed}");
                let is_one_segment = segment_end(first - usize::from(first > 0)) == first
                    && end <= segment_end(first);
                assert!(piece.split == 0 || is_one_segment, "seed {seed}");
                for query in 0..piece.queries {
                    let number = (piece.first_query + query) as usize;
                    assert!(piece.window_start as usize <= window.first_visible(number / group));
                    let sees_to = (piece.span_end as usize).max(number / group + 1);
                    assert_eq!(sees_to, rows[row].last_visible(number / group) + 1);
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
                assert!(first <= window.first_visible(number / group), "seed {seed}");
                assert!(
                    rows[row].last_visible(number / group) < end && end <= rows[row].positions.end,
                    "seed {seed}"
                );
            }
        }
        assert!(split_pieces > 0);
    }
}
