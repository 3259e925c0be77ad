//! A page is one KV head of one block. In any format it reads as matmul panels: keys as
//! `[head_dim][token]`, and values as `[value_dim / PANEL][token][PANEL]`.

use std::marker::PhantomData;

use bytemuck::{cast_slice, cast_slice_mut};
use half::bf16;
use slabserve_core::BLOCK_TOKENS;

use crate::AttentionSpec;
use crate::attention::format::{Codes, hadamard};
use crate::cpu::{Lanes, PANEL, Prefetch, Stored};

const _: () = assert!(BLOCK_TOKENS == PANEL, "a block's keys make one panel");

pub trait Pages: Send + Sync + 'static {
    type Element: Stored;

    fn page_bytes(&self) -> usize;

    /// Applies a quantised format's Hadamard transform, which is its own inverse.
    #[inline(always)]
    fn hadamard(&self, _vector: &mut [f32]) {}

    fn write(&self, page: &mut [u8], slot: usize, key: &[f32], value: &[f32]);

    fn keys<'a>(&self, page: &'a [u8], room: &'a mut [Lanes]) -> &'a [[Self::Element; PANEL]];

    fn values<'a>(&self, page: &'a [u8], room: &'a mut [Lanes]) -> &'a [[Self::Element; PANEL]];

    /// Prefetches a page from this panel row on.
    fn prefetch(&self, page: &[u8], row: usize) -> Prefetch;
}

/// How many panel rows a page has.
#[derive(Clone, Copy)]
pub struct Rows {
    pub keys: usize,
    pub values: usize,
}

impl Rows {
    pub fn of(spec: &AttentionSpec) -> Self {
        Self { keys: spec.head_dim, values: spec.value_dim().next_multiple_of(PANEL) }
    }
}

/// Unquantised pages, which are stored as panels and read in place.
pub struct Floats<W>(pub Rows, pub PhantomData<W>);

impl<W: Stored> Pages for Floats<W> {
    type Element = W;

    #[inline(always)]
    fn page_bytes(&self) -> usize {
        (self.0.keys + self.0.values) * size_of::<[W; PANEL]>()
    }

    #[inline(always)]
    fn write(&self, page: &mut [u8], slot: usize, key: &[f32], value: &[f32]) {
        let (keys, values) = cast_slice_mut::<_, [W; PANEL]>(page).split_at_mut(self.0.keys);
        for (lanes, &element) in keys.iter_mut().zip(key) {
            lanes[W::place(slot)] = W::narrow(element);
        }
        for (panel, elements) in values.chunks_mut(BLOCK_TOKENS).zip(value.chunks(PANEL)) {
            for (column, &element) in elements.iter().enumerate() {
                panel[slot][W::place(column)] = W::narrow(element);
            }
        }
    }

    #[inline(always)]
    fn keys<'a>(&self, page: &'a [u8], _: &'a mut [Lanes]) -> &'a [[W; PANEL]] {
        &cast_slice(page)[..self.0.keys]
    }

    #[inline(always)]
    fn values<'a>(&self, page: &'a [u8], _: &'a mut [Lanes]) -> &'a [[W; PANEL]] {
        &cast_slice(page)[self.0.keys..]
    }

    #[inline(always)]
    fn prefetch(&self, page: &[u8], row: usize) -> Prefetch {
        Prefetch::spread_over(&cast_slice::<_, [W; PANEL]>(page)[row..], 1)
    }
}

/// Quantised pages: the scales of the keys and of the values, then the panels as codes. With four
/// bits, columns `c` and `c + 8` share a byte.
pub struct QuantizedPages<const BITS: usize, const IS_FP8: bool>(pub Rows);

type Scales = [[bf16; BLOCK_TOKENS]; 2];

impl<const BITS: usize, const IS_FP8: bool> QuantizedPages<BITS, IS_FP8> {
    const CODES: Codes = Codes { bits: BITS, is_fp8: IS_FP8 };
    const ROW_BYTES: usize = PANEL * BITS / 8;

    #[inline(always)]
    fn put(rows: &mut [u8], row: usize, column: usize, code: u8) {
        let byte = &mut rows[row * Self::ROW_BYTES + column % Self::ROW_BYTES];
        let shift = column / Self::ROW_BYTES * BITS;
        *byte = *byte & !(u8::MAX >> (8 - BITS) << shift) | code << shift;
    }

    #[inline(always)]
    fn decode(row: &[u8], scales: &[f32; PANEL], lanes: &mut Lanes) {
        let mut codes = [0; PANEL];
        for (part, codes) in codes.chunks_exact_mut(Self::ROW_BYTES).enumerate() {
            for (code, &byte) in codes.iter_mut().zip(row) {
                *code = i32::from(byte) >> (part * BITS) & ((1 << BITS) - 1);
            }
        }
        for column in 0..PANEL {
            lanes.0[column] = Self::CODES.decode(codes[column]) * scales[column];
        }
    }

    /// The scales of the keys (0) or the values (1), and the page's rows.
    #[inline(always)]
    fn open(page: &[u8], side: usize) -> ([f32; BLOCK_TOKENS], &[u8]) {
        let (scales, rows) = page.split_at(size_of::<Scales>());
        let mut wide = [0.0; BLOCK_TOKENS];
        for (wide, scale) in wide.iter_mut().zip(bytemuck::from_bytes::<Scales>(scales)[side]) {
            *wide = f32::from_bits(u32::from(scale.to_bits()) << 16);
        }
        (wide, rows)
    }
}

impl<const BITS: usize, const IS_FP8: bool> Pages for QuantizedPages<BITS, IS_FP8> {
    type Element = f32;

    #[inline(always)]
    fn page_bytes(&self) -> usize {
        size_of::<Scales>() + (self.0.keys + self.0.values) * Self::ROW_BYTES
    }

    #[inline(always)]
    fn hadamard(&self, vector: &mut [f32]) {
        hadamard(vector);
    }

    #[inline(always)]
    fn write(&self, page: &mut [u8], slot: usize, key: &[f32], value: &[f32]) {
        let (scales, rows) = page.split_at_mut(size_of::<Scales>());
        let [of_keys, of_values] = bytemuck::from_bytes_mut::<Scales>(scales);
        (of_keys[slot], of_values[slot]) = (Self::CODES.scale_of(key), Self::CODES.scale_of(value));
        let (key_scale, value_scale) = (of_keys[slot].to_f32(), of_values[slot].to_f32());
        for (index, &element) in key.iter().enumerate() {
            Self::put(rows, index, slot, Self::CODES.encode(element, key_scale));
        }
        for (index, &element) in value.iter().enumerate() {
            let row = self.0.keys + index / PANEL * BLOCK_TOKENS + slot;
            Self::put(rows, row, index % PANEL, Self::CODES.encode(element, value_scale));
        }
    }

    #[inline(always)]
    fn keys<'a>(&self, page: &'a [u8], room: &'a mut [Lanes]) -> &'a [[f32; PANEL]] {
        let ((scales, rows), room) = (Self::open(page, 0), &mut room[..self.0.keys]);
        for (lanes, row) in room.iter_mut().zip(rows.chunks_exact(Self::ROW_BYTES)) {
            Self::decode(row, &scales, lanes);
        }
        cast_slice(room)
    }

    #[inline(always)]
    fn values<'a>(&self, page: &'a [u8], room: &'a mut [Lanes]) -> &'a [[f32; PANEL]] {
        let ((scales, rows), room) = (Self::open(page, 1), &mut room[..self.0.values]);
        let rows = rows[self.0.keys * Self::ROW_BYTES..].chunks_exact(Self::ROW_BYTES);
        for (index, (lanes, row)) in room.iter_mut().zip(rows).enumerate() {
            Self::decode(row, &[scales[index % BLOCK_TOKENS]; PANEL], lanes);
        }
        cast_slice(room)
    }

    #[inline(always)]
    fn prefetch(&self, page: &[u8], row: usize) -> Prefetch {
        Prefetch::spread_over(page[row * Self::ROW_BYTES..].as_chunks::<PANEL>().0, 8 / BITS)
    }
}
