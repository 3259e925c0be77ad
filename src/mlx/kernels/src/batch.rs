//! The table of rows that goes with a step's flat `[tokens, hidden]` array.

use std::any::Any;
use std::cell::RefCell;
use std::collections::HashSet;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, ensure};
use slabserve_scheduler::BLOCK_TOKENS;

pub struct Batch {
    rows: Arc<[Row]>,
    tokens: usize,
    blocks_needed: usize,
    tables: RefCell<Vec<Rc<dyn Any>>>,
}

/// One sequence's run of tokens.
#[derive(Clone, Debug)]
pub struct Row {
    /// Where the run lies in the flat array.
    pub offset: usize,
    /// Where it lies in its sequence.
    pub positions: Range<usize>,
    /// The slab block of every `BLOCK_TOKENS` positions, from zero to the end of the run.
    pub blocks: Vec<u32>,
}

impl Batch {
    /// The rows lie end to end; tokens after them, up to `tokens`, are padding.
    /// Kernels write in place on the strength of these checks.
    pub fn new(rows: Vec<Row>, tokens: usize) -> Result<Self> {
        let mut written = HashSet::new();
        let mut end = 0;
        for row in &rows {
            ensure!(row.offset == end && !row.positions.is_empty(), "rows must lie end to end");
            ensure!(row.blocks.len() == row.positions.end.div_ceil(BLOCK_TOKENS), "a short table");
            for &block in &row.blocks[row.positions.start / BLOCK_TOKENS..] {
                ensure!(written.insert(block), "block {block} would be written twice");
            }
            end += row.positions.len();
        }
        ensure!((1..=tokens).contains(&end), "{end} tokens do not make a batch of {tokens}");
        let highest = rows.iter().flat_map(|row| &row.blocks).max().copied().unwrap_or(0);
        let blocks_needed = highest as usize + 1;
        Ok(Self { rows: rows.into(), tokens, blocks_needed, tables: RefCell::default() })
    }

    pub fn rows(&self) -> &Arc<[Row]> {
        &self.rows
    }

    /// With padding.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    pub(crate) fn blocks_needed(&self) -> usize {
        self.blocks_needed
    }

    /// The position of every token; zero for padding.
    pub(crate) fn positions(&self) -> Vec<u32> {
        let positions = self.rows.iter().flat_map(|row| row.positions.clone());
        positions
            .map(|position| position as u32)
            .chain([0].into_iter().cycle())
            .take(self.tokens)
            .collect()
    }

    /// The slab slot of every token but padding.
    pub(crate) fn slots(&self) -> Vec<u32> {
        let rows = self.rows.iter();
        rows.flat_map(|row| row.positions.clone().map(|position| row.slot(position))).collect()
    }

    /// A kernel's index tables: built for the first layer that asks, and shared by all with its key.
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

impl Row {
    /// Where a position of this sequence lies in the slab, counted in tokens.
    pub(crate) fn slot(&self, position: usize) -> u32 {
        self.blocks[position / BLOCK_TOKENS] * BLOCK_TOKENS as u32
            + (position % BLOCK_TOKENS) as u32
    }

    /// Where a position of this run lies in the flat array.
    pub(crate) fn token(&self, position: usize) -> usize {
        self.offset + position - self.positions.start
    }
}
