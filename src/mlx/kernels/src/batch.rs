//! The table of rows that goes with a step's flat `[tokens, hidden]` array.

use std::any::Any;
use std::cell::RefCell;
use std::collections::HashSet;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use slabserve_core::{BLOCK_TOKENS, MediaSpan, MropePosition, Row, StateKind, Variant};

use crate::{AdapterChoices, MultimodalEmbeddings, Slab};

/// A step's rows, validated. Kernels rely on the checks made here to write in place safely, and on
/// a batch being applied to each slab of recurrent state only once.
pub struct Batch {
    /// The multimodal embeddings of the rows that read images.
    pub mm_embeddings: MultimodalEmbeddings,
    pub adapters: AdapterChoices,
    rope_positions: Vec<MropePosition>,
    variants: Vec<Variant>,
    pools: Vec<Pool>,
    recurrent: Arc<[RecurrentRow]>,
    highest_slot: u32,
    /// The most draft tokens that a recurrent row records or replays.
    longest_draft: usize,
    tables: RefCell<Vec<Rc<dyn Any>>>,
}

struct Pool {
    rows: Arc<[PagedRow]>,
    highest_block: u32,
    /// The longest window that every row's table reaches back through.
    widest_window: usize,
    has_first_blocks: bool,
}

/// One sequence's run of tokens, as attention sees it.
#[derive(Clone, Debug)]
pub(crate) struct PagedRow {
    /// Where the run lies in the flat array.
    pub offset: usize,
    /// The run's positions in its sequence.
    pub positions: Range<usize>,
    /// The blocks before this one have left the window.
    pub first_block: usize,
    pub blocks: Vec<u32>,
    /// The first block, if it has left the window but is kept as StreamingLLM's attention sink.
    pub sink_block: Option<u32>,
    /// The parts of `positions`, in order, in which each token sees all the others.
    pub bidirectional: Vec<Range<usize>>,
}

/// One sequence's run of tokens, as a recurrent layer sees it.
#[derive(Clone, Debug)]
pub(crate) struct RecurrentRow {
    /// Where the run lies in the flat array.
    pub tokens: Range<usize>,
    /// The slot to start from. `None` starts from zeros.
    pub from: Option<u32>,
    pub to: u32,
    /// How many of the draft tokens recorded in `from` are applied to the state first.
    pub replayed: usize,
    /// The number of draft tokens: none, or all tokens but the first. They are recorded in `to`,
    /// but not applied to its state.
    pub drafted: usize,
}

impl Batch {
    /// The rows lie end to end; tokens after them, up to `tokens`, are padding.
    pub fn new(rows: &[Row], tokens: usize) -> Result<Self> {
        let pool_count = rows.first().context("a batch needs a row")?.tables.len();
        let (mut rope_positions, mut pools, mut recurrent) =
            (vec![], vec![vec![]; pool_count], vec![]);
        let mut variants = Vec::with_capacity(tokens);
        for row in rows {
            let (offset, run) =
                (rope_positions.len(), row.start..row.start + row.input.token_count());
            let is_like_first =
                row.tables.len() == pool_count && row.state.is_some() == rows[0].state.is_some();
            ensure!(!run.is_empty() && is_like_first, "a row is empty or lacks a table or a slot");
            rope_positions.extend(
                run.clone().map(|position| MediaSpan::rope_position(&row.media.spans, position)),
            );
            variants.resize(rope_positions.len(), row.variant);
            let spans = &row.media.spans[MediaSpan::within(&row.media.spans, run.clone())];
            let spans = spans.iter().filter(|span| span.is_bidirectional);
            let bidirectional =
                Vec::from_iter(spans.map(|span| span.tokens.start.max(run.start)..span.tokens.end));
            ensure!(
                bidirectional.iter().all(|span| span.end <= run.end),
                "a row ends inside a bidirectional span"
            );
            for (pool, table) in pools.iter_mut().zip(&row.tables) {
                let blocks = table.blocks.iter().map(|block| block.0).collect();
                pool.push(PagedRow {
                    offset,
                    positions: run.clone(),
                    first_block: table.first,
                    sink_block: table.sink_block.map(|block| block.0),
                    blocks,
                    bidirectional: bidirectional.clone(),
                });
            }
            recurrent.extend(row.state.as_ref().map(|state| RecurrentRow {
                tokens: offset..rope_positions.len(),
                from: state.from.map(|slot| slot.0),
                to: state.to.0,
                replayed: state.from.map_or(0, |_| state.replayed),
                drafted: row.input.draft().len(),
            }));
        }
        ensure!(
            rope_positions.len() <= tokens,
            "{} tokens exceed a batch of {tokens}",
            rope_positions.len()
        );
        rope_positions.resize(tokens, [0; 3]);
        variants.resize(tokens, Variant::default());
        Ok(Self {
            mm_embeddings: MultimodalEmbeddings::default(),
            adapters: variants.iter().map(|variant| variant.adapter).collect(),
            rope_positions,
            variants,
            pools: pools.into_iter().map(Pool::new).collect::<Result<_>>()?,
            highest_slot: check_slots(&recurrent)?,
            longest_draft: recurrent
                .iter()
                .map(|it| it.drafted.max(it.replayed))
                .max()
                .unwrap_or(0),
            recurrent: recurrent.into(),
            tables: RefCell::default(),
        })
    }

    /// The number of tokens, including padding.
    pub fn tokens(&self) -> usize {
        self.rope_positions.len()
    }

    /// The rotary position of every token; zero for padding.
    pub(crate) fn rope_positions(&self) -> &[MropePosition] {
        &self.rope_positions
    }

    /// The model variant of every token.
    pub(crate) fn variants(&self) -> &[Variant] {
        &self.variants
    }

    pub(crate) fn paged_rows(&self, slab: &Slab, kind: StateKind) -> Result<&Arc<[PagedRow]>> {
        let pool = slab
            .pool
            .and_then(|pool| self.pools.get(pool))
            .context("the batch has no block tables for a slab")?;
        slab.ensure_holds([pool.highest_block])?;
        ensure!(
            kind.window().unwrap_or(usize::MAX) <= pool.widest_window,
            "a block table starts inside the window"
        );
        ensure!(pool.has_first_blocks || !kind.keeps_sink(), "a block table lacks its sink block");
        Ok(&pool.rows)
    }

    /// The recurrent rows, checked against a slab whose slots can record `room` draft tokens.
    pub(crate) fn recurrent_rows(&self, slab: &Slab, room: usize) -> Result<&Arc<[RecurrentRow]>> {
        ensure!(!self.recurrent.is_empty(), "the batch has no state slots");
        slab.ensure_holds([self.highest_slot])?;
        ensure!(self.longest_draft <= room, "a slot can note only {room} tokens of a draft");
        Ok(&self.recurrent)
    }

    /// A kernel's index tables: built for the first layer that asks, and shared by all
    /// with its key.
    pub(crate) fn tables<Key: PartialEq + 'static, Tables: 'static>(
        &self,
        key: Key,
        build: impl FnOnce() -> Result<Tables>,
    ) -> Result<Rc<Tables>> {
        let mut all = self.tables.borrow_mut();
        let mut known = all.iter().filter_map(|entry| entry.downcast_ref::<(Key, Rc<Tables>)>());
        if let Some((_, tables)) = known.find(|(other, _)| *other == key) {
            return Ok(tables.clone());
        }
        let tables = Rc::new(build()?);
        all.push(Rc::new((key, tables.clone())));
        Ok(tables)
    }
}

impl Pool {
    fn new(rows: Vec<PagedRow>) -> Result<Self> {
        let (mut written, mut widest_window) = (HashSet::new(), usize::MAX);
        for row in &rows {
            let touched = row.touched_blocks();
            let covers = row.first_block <= touched.start
                && row.first_block + row.blocks.len() == touched.end;
            ensure!(covers, "a block table does not cover its row");
            for block in touched.map(|index| row.block(index)) {
                ensure!(written.insert(block), "block {block} would be written twice");
            }
            if row.first_block > 0 {
                widest_window =
                    widest_window.min(row.positions.start + 1 - row.first_block * BLOCK_TOKENS);
            }
        }
        let blocks = rows.iter().flat_map(|row| row.blocks.iter().chain(&row.sink_block));
        let highest_block = blocks.copied().max().unwrap_or(0);
        let has_first_blocks =
            rows.iter().all(|row| row.first_block == 0 || row.sink_block.is_some());
        Ok(Self { rows: rows.into(), highest_block, widest_window, has_first_blocks })
    }
}

/// Checks that no slot that one row writes is used by another, and returns the highest slot.
fn check_slots(rows: &[RecurrentRow]) -> Result<u32> {
    let written: HashSet<_> = rows.iter().map(|row| row.to).collect();
    let only_read = || rows.iter().filter_map(|row| row.from.filter(|&from| from != row.to));
    let apart = written.len() == rows.len() && !only_read().any(|slot| written.contains(&slot));
    ensure!(apart, "a slot that one row writes is used by another");
    Ok(only_read().chain(written).max().unwrap_or(0))
}

impl PagedRow {
    /// The block that holds positions from `index * BLOCK_TOKENS` on.
    pub fn block(&self, index: usize) -> u32 {
        let sink_block = self.sink_block.filter(|_| index < self.first_block);
        sink_block.unwrap_or_else(|| self.blocks[index - self.first_block])
    }

    /// The last key that the query at `position` sees.
    #[inline(always)]
    pub fn last_visible(&self, position: usize) -> usize {
        let span = self.bidirectional.iter().find(|span| span.contains(&position));
        span.map_or(position, |span| span.end - 1)
    }

    /// The indices of the blocks that the run writes to.
    pub fn touched_blocks(&self) -> Range<usize> {
        self.positions.start / BLOCK_TOKENS..self.positions.end.div_ceil(BLOCK_TOKENS)
    }

    /// Where a position of this sequence lies in the slab, counted in tokens.
    pub fn slot(&self, position: usize) -> u32 {
        self.block(position / BLOCK_TOKENS) * BLOCK_TOKENS as u32 + (position % BLOCK_TOKENS) as u32
    }

    pub fn written_slots(&self) -> impl Iterator<Item = u32> {
        self.positions.clone().map(|position| self.slot(position))
    }

    /// Where a position of this run lies in the flat array.
    pub fn token(&self, position: usize) -> usize {
        self.offset + position - self.positions.start
    }
}

impl RecurrentRow {
    /// The row in the layout of `RecurrentRow` in `cuda/prelude.cuh`.
    pub fn words(&self) -> [u32; 8] {
        let [first, count, replayed, drafted] =
            [self.tokens.start, self.tokens.len(), self.replayed, self.drafted].map(|it| it as u32);
        [first, count, self.from.unwrap_or(u32::MAX), self.to, replayed, drafted, 0, 0]
    }

    /// How many of the row's tokens are applied to the state: all but the draft tokens.
    pub fn non_draft_tokens(&self) -> usize {
        self.tokens.len() - self.drafted
    }
}
