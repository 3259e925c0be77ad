//! Pads a step's rows into a few batches, and lists the slab's vectors that each one reads.

use std::collections::BTreeMap;

use anyhow::Result;
use mlx_rs::{Array, ops};
use slabserve_core::BLOCK_TOKENS;

use crate::Backend;
use crate::attention::AttentionWindow;
use crate::batch::PagedRow;
use crate::selection::{Selection, length_class, padded};
use crate::tensor::dims;

/// Padded key counts are multiples of this, so that buffers of one step fit the next.
const KEY_PADDING: usize = 64;

/// The most keys that are copied out of the slab at once, unless one row has more. The pool sets no
/// such bound, because every row gets its own copy of a prefix that they share.
pub const MAX_GATHERED_KEYS: usize = 1 << 17;

/// All that a layer's tables depend on. The slab is `[slots * kv_heads * parts, width]`.
#[derive(Clone, Copy, PartialEq)]
pub struct Layout {
    pub window: AttentionWindow,
    pub kv_heads: usize,
    /// A head has a key and then a value, or one vector if its value is the tail of its key.
    pub parts: usize,
}

pub struct Groups {
    pub groups: Vec<Group>,
    /// Selects each token's result from those of all groups.
    pub results: Selection,
}

/// Rows of about one size, attended as one batch. Padding repeats a row's last query and key.
pub struct Group {
    pub rows: usize,
    /// The padded number of keys in a row.
    pub keys: usize,
    /// `[rows, queries]` of the step's tokens, flattened.
    pub queries: Selection,
    /// `[parts, rows, kv_heads, keys]` of the slab's vectors, flattened. In this order, MLX's
    /// attention takes them without another copy.
    pub vectors: Array,
    pub visible: Visible,
}

pub enum Visible {
    /// A lone query sees this many keys. MLX has its fastest kernels for that case.
    First(usize),
    /// `[rows, 1, queries, keys]`, to be added to the scores.
    Mask(Array),
}

impl Layout {
    pub fn vectors_in_slot(self) -> usize {
        self.kv_heads * self.parts
    }

    /// Uploads the indices of all the vectors in these slots.
    pub fn vectors_of(self, backend: &Backend, slots: impl Iterator<Item = u32>) -> Result<Array> {
        let size = self.vectors_in_slot() as u32;
        backend.upload(&Vec::from_iter(slots.flat_map(|slot| slot * size..(slot + 1) * size)))
    }

    /// `order` lists any tokens whose results come before those of the groups.
    pub fn groups<'a>(
        self,
        backend: &Backend,
        rows: impl IntoIterator<Item = &'a PagedRow>,
        mut order: Vec<u32>,
        tokens: usize,
    ) -> Result<Groups> {
        let mut classes = BTreeMap::<_, Vec<&PagedRow>>::new();
        for row in rows {
            let key_class = self.key_count(row).max(1024).ilog2() / 2;
            classes.entry((length_class(row.positions.len()), key_class)).or_default().push(row);
        }
        let within_bound = classes
            .values()
            .flat_map(|rows| rows.chunks((MAX_GATHERED_KEYS / self.most_keys(rows)).max(1)));
        let mut groups = Vec::new();
        for rows in within_bound {
            let length = rows.iter().map(|row| row.positions.len()).max().unwrap_or(1);
            let queries = rows
                .iter()
                .flat_map(|row| padded(row.offset..row.token(row.positions.end), length));
            let queries = Vec::from_iter(queries.map(|token| token as u32));
            groups.push(Group {
                rows: rows.len(),
                keys: self.most_keys(rows),
                queries: Selection::new(backend, &queries)?,
                vectors: self.vectors(backend, rows)?,
                visible: match rows {
                    [row] if length == 1 && self.window.sink_block.is_none() => {
                        Visible::First(self.key_count(row))
                    }
                    _ => Visible::Mask(self.mask(backend, rows, length)?),
                },
            });
            order.extend(queries);
        }
        Ok(Groups { groups, results: Selection::inverse(backend, &order, tokens)? })
    }

    /// The position of a row's gathered key number `index`. A row gathers any keys of the sink
    /// block before its queries' windows, and then the windows.
    fn key_at(self, row: &PagedRow, index: usize) -> usize {
        let first = self.window.first_visible(row.positions.start);
        let keeps_sink = self.window.sink_block.map_or(0, |_| first.min(BLOCK_TOKENS));
        if index < keeps_sink { index } else { first + index - keeps_sink }
    }

    fn key_count(self, row: &PagedRow) -> usize {
        let skipped = self.key_at(row, BLOCK_TOKENS) - BLOCK_TOKENS;
        row.positions.end - skipped
    }

    fn most_keys(self, rows: &[&PagedRow]) -> usize {
        rows.iter().map(|row| self.key_count(row)).max().unwrap_or(1).next_multiple_of(KEY_PADDING)
    }

    fn vectors(self, backend: &Backend, rows: &[&PagedRow]) -> Result<Array> {
        let firsts = table(backend, rows, self.most_keys(rows), |row, index| {
            let slot = row.slot(self.key_at(row, index).min(row.positions.end - 1));
            slot as usize * self.vectors_in_slot()
        })?;
        let offsets = ops::arange::<_, u32>(None, self.vectors_in_slot() as u32, None)?;
        let offsets = offsets.reshape(&dims([self.kv_heads, 1, self.parts, 1]))?.swap_axes(0, 2)?;
        Ok(firsts.expand_dims(1)?.add(offsets)?.flatten(None, None)?)
    }

    fn mask(self, backend: &Backend, rows: &[&PagedRow], queries: usize) -> Result<Array> {
        let by_query = |entry: &dyn Fn(&PagedRow, usize) -> usize| -> Result<Array> {
            let entries = table(backend, rows, queries, |row, index| {
                entry(row, (row.positions.start + index).min(row.positions.end - 1))
            })?;
            Ok(entries.expand_dims_axes(&[1, 3])?)
        };
        let key = table(backend, rows, self.most_keys(rows), |row, index| self.key_at(row, index))?;
        let key = key.expand_dims_axes(&[1, 2])?;
        let is_within = |window: AttentionWindow| -> Result<Array> {
            Ok(key.ge(by_query(&|_, position| window.first_visible(position))?)?)
        };
        let mut visible = key.le(by_query(&PagedRow::last_visible)?)?;
        if self.window.sink_block.is_some() {
            let is_sink_block = key.lt(Array::from_int(BLOCK_TOKENS as i32))?;
            let (sink, rest) = (is_within(self.window.of_first_block())?, is_within(self.window)?);
            visible = visible.logical_and(ops::select(is_sink_block, sink, rest)?)?;
        } else if self.window.size.is_some() {
            visible = visible.logical_and(is_within(self.window)?)?;
        }
        let mask = ops::select(visible, Array::from_f32(0.0), Array::from_f32(f32::NEG_INFINITY))?;
        Ok(mask.as_dtype(backend.activations())?)
    }
}

/// `[rows, width]`.
fn table(
    backend: &Backend,
    rows: &[&PagedRow],
    width: usize,
    entry: impl Fn(&PagedRow, usize) -> usize,
) -> Result<Array> {
    let mut entries = Vec::with_capacity(rows.len() * width);
    for row in rows {
        entries.extend((0..width).map(|index| entry(row, index) as u32));
    }
    Ok(backend.upload(&entries)?.reshape(&dims([rows.len(), width]))?)
}
