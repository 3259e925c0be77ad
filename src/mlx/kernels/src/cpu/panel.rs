//! The one inner loop of matmul and attention: a few rows times a panel of sixteen columns.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use pulp::Simd;

use crate::Float;

pub const PANEL: usize = 16;
const CACHE_LINE: usize = 64;

/// Six rows of sums take twelve of AVX2's sixteen registers.
pub const MAX_TILE_ROWS: usize = 6;

/// Steps of the depth in one pass of the loop, which share its counting and its addresses.
const UNROLL: usize = 4;

/// Steps of the depth in which a 16-bit panel moves on by a cache line.
const PREFETCH_EVERY: usize = 2;

/// Adds `rows · panels` to `sums`. Each sum is one chain of multiply-adds in the order of the
/// depth, so it has the same bits in a tile of any shape.
#[inline(always)]
pub fn accumulate<S: Simd, W: Stored, const ROWS: usize, const PANELS: usize>(
    simd: S,
    sums: &mut [[Lanes; PANELS]; ROWS],
    rows: [&[f32]; ROWS],
    panels: [&[[W; PANEL]]; PANELS],
    mut ahead: [Prefetch; PANELS],
) {
    // Slices of one known length need no bounds checks in the loop.
    let (depth, passes) = (panels[0].len(), panels[0].len() / UNROLL);
    let row_passes: [_; ROWS] = from_fn(|r| &rows[r].as_chunks::<UNROLL>().0[..passes]);
    let panel_passes: [_; PANELS] = from_fn(|p| &panels[p].as_chunks::<UNROLL>().0[..passes]);
    for pass in 0..passes {
        for k in 0..UNROLL {
            for p in 0..PANELS {
                if k.is_multiple_of(PREFETCH_EVERY) {
                    ahead[p].advance();
                }
                add_products(simd, sums, p, |r| row_passes[r][pass][k], &panel_passes[p][pass][k]);
            }
        }
    }
    for k in passes * UNROLL..depth {
        for (p, panel) in panels.iter().enumerate() {
            add_products(simd, sums, p, |r| rows[r][k], &panel[k]);
        }
    }
}

#[inline(always)]
fn add_products<S: Simd, W: Stored, const ROWS: usize, const PANELS: usize>(
    simd: S,
    sums: &mut [[Lanes; PANELS]; ROWS],
    panel: usize,
    factor_of_row: impl Fn(usize) -> f32,
    columns: &[W; PANEL],
) {
    let columns = W::widen_lanes(simd, columns);
    for (row, sums) in sums.iter_mut().enumerate() {
        let factor = simd.splat_f32s(factor_of_row(row));
        let sums = sums[panel].vectors_mut::<S>();
        for (v, &column) in columns.vectors::<S>().iter().enumerate() {
            sums[v] = simd.mul_add_e_f32s(factor, column, sums[v]);
        }
    }
}

/// Memory to start loading, a little at a time, while [`accumulate`] runs.
#[derive(Clone, Copy)]
pub struct Prefetch {
    next: *const u8,
    step: usize,
}

impl Prefetch {
    /// Keeps just ahead in the panel being read. Hardware prefetchers would stop at each page.
    #[inline(always)]
    pub fn ahead_in<W>(panel: &[[W; PANEL]]) -> Self {
        let whole = Self::share_of(panel, 0, 1);
        Self { next: whole.next.wrapping_add(16 * CACHE_LINE), ..whole }
    }

    /// One of `parts` equal shares of a panel as deep as the one being read.
    #[inline(always)]
    pub fn share_of<W>(panel: &[[W; PANEL]], part: usize, parts: usize) -> Self {
        let next = panel.as_ptr().wrapping_add(panel.len() * part / parts).cast();
        Self { next, step: (PREFETCH_EVERY * size_of::<[W; PANEL]>()).div_ceil(parts) }
    }

    #[inline(always)]
    fn advance(&mut self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has SSE, and a prefetch of any address is harmless.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(self.next.cast());
        }
        self.next = self.next.wrapping_add(self.step);
    }
}

/// One row of a panel in f32: two AVX2 vectors, or four of NEON.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Lanes(pub [f32; PANEL]);

impl Lanes {
    /// `self * scale + other * factor`.
    #[inline(always)]
    pub fn scale_and_add<S: Simd>(
        mut self,
        simd: S,
        scale: f32,
        factor: f32,
        other: &Self,
    ) -> Self {
        for (own, &other) in self.vectors_mut::<S>().iter_mut().zip(other.vectors::<S>()) {
            let added = simd.mul_f32s(other, simd.splat_f32s(factor));
            *own = simd.mul_add_e_f32s(*own, simd.splat_f32s(scale), added);
        }
        self
    }

    #[inline(always)]
    fn vectors<S: Simd>(&self) -> &[S::f32s] {
        bytemuck::cast_slice(std::slice::from_ref(self))
    }

    #[inline(always)]
    fn vectors_mut<S: Simd>(&mut self) -> &mut [S::f32s] {
        bytemuck::cast_slice_mut(std::slice::from_mut(self))
    }
}

/// The whole panel rows in a slab, from its first cache line on. MLX aligns to 8 bytes only.
pub fn aligned<W: Stored>(bytes: &mut [u8]) -> &mut [[W; PANEL]] {
    let skipped = bytes.as_ptr().align_offset(CACHE_LINE);
    let rows = (bytes.len() - skipped) / size_of::<[W; PANEL]>();
    bytemuck::cast_slice_mut(&mut bytes[skipped..][..rows * size_of::<[W; PANEL]>()])
}

/// A type that weights, keys and values are kept in.
pub trait Stored: Pod + Send + Sync {
    const FLOAT: Float;

    fn narrow(value: f32) -> Self;

    fn widen(self) -> f32;

    /// Where a column lies in a panel's row. Columns `c` and `c + 8` of a 16-bit type share a
    /// 32-bit word, so that one load, a shift and a mask give all sixteen in order.
    #[inline(always)]
    fn place(column: usize) -> usize {
        if size_of::<Self>() == 2 { column % 8 * 2 + column / 8 } else { column }
    }

    fn widen_lanes<S: Simd>(simd: S, row: &[Self; PANEL]) -> Lanes;
}

impl Stored for f32 {
    const FLOAT: Float = Float::F32;

    fn narrow(value: f32) -> Self {
        value
    }

    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn widen_lanes<S: Simd>(_: S, row: &[Self; PANEL]) -> Lanes {
        Lanes(*row)
    }
}

impl Stored for bf16 {
    const FLOAT: Float = Float::Bf16;

    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }

    #[inline(always)]
    fn widen_lanes<S: Simd>(simd: S, row: &[Self; PANEL]) -> Lanes {
        split_words(simd, bytemuck::cast(*row))
    }
}

impl Stored for f16 {
    const FLOAT: Float = Float::F16;

    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }

    /// Exact, and without subnormal f32 arithmetic, which is very slow on some processors.
    #[inline(always)]
    fn widen_lanes<S: Simd>(simd: S, row: &[Self; PANEL]) -> Lanes {
        let mut lanes = split_words(simd, bytemuck::cast(*row));
        for vector in lanes.vectors_mut::<S>() {
            let bits = simd.transmute_u32s_f32s(*vector);
            let sign = simd.and_u32s(bits, simd.splat_u32s(1 << 31));
            // With the exponent's top three bits set, f16's infinity and NaN become f32's.
            let moved = simd.wrapping_dyn_shr_u32s(bits, simd.splat_u32s(3));
            let raised =
                simd.transmute_f32s_u32s(simd.or_u32s(moved, simd.splat_u32s(0x7000_0000)));
            let normal = simd.mul_f32s(raised, simd.splat_f32s(f32::from_bits((127 - 112) << 23)));
            // A subnormal has gained a leading one. Taking it off lowers only those.
            let smallest = simd.splat_f32s(-f16::MIN_POSITIVE.to_f32_const());
            let subnormal = simd.mul_add_e_f32s(normal, simd.splat_f32s(2.0), smallest);
            *vector =
                simd.or_f32s(simd.min_f32s(normal, subnormal), simd.transmute_f32s_u32s(sign));
        }
        lanes
    }
}

/// Puts each 16-bit half in the top of a lane: the low halves first.
#[inline(always)]
fn split_words<S: Simd>(simd: S, words: [u32; PANEL / 2]) -> Lanes {
    let mut lanes = Lanes::default();
    let (low, high) = lanes.vectors_mut::<S>().split_at_mut(PANEL / 2 / S::F32_LANES);
    for v in 0..low.len() {
        let words = &words[v * S::U32_LANES..][..S::U32_LANES];
        let words: S::u32s = bytemuck::pod_read_unaligned(bytemuck::cast_slice(words));
        low[v] = simd.transmute_f32s_u32s(simd.wrapping_dyn_shl_u32s(words, simd.splat_u32s(16)));
        high[v] = simd.transmute_f32s_u32s(simd.and_u32s(words, simd.splat_u32s(0xffff_0000)));
    }
    lanes
}

/// The `FnOnce` bound matters: a closure of another kind is called through a shim, which is not
/// inlined and so is compiled without the instruction set.
#[inline(always)]
pub fn with_features<S: Simd, Output>(simd: S, body: impl FnOnce() -> Output) -> Output {
    simd.vectorize(body)
}

/// Runs the body compiled for AVX2 and FMA, or for NEON, if this processor has them.
/// Only what is inlined into the body gains from it.
macro_rules! vectorized {
    (|$simd:ident| $body:expr) => {
        match $crate::cpu::Vectors::try_new() {
            Some($simd) => $crate::cpu::with_features(
                $simd,
                #[inline(always)]
                || $body,
            ),
            None => {
                let $simd = pulp::Scalar;
                $body
            }
        }
    };
}

/// Runs the body with a name for the [`Stored`] type of a [`Float`].
macro_rules! with_stored {
    ($float:expr, |$stored:ident| $body:expr) => {
        match $float {
            $crate::Float::F32 => {
                type $stored = f32;
                $body
            }
            $crate::Float::Bf16 => {
                type $stored = half::bf16;
                $body
            }
            $crate::Float::F16 => {
                type $stored = half::f16;
                $body
            }
        }
    };
}

/// Runs the body with a row count of at most [`MAX_TILE_ROWS`] as a constant.
macro_rules! with_tile_rows {
    ($count:expr, |$rows:ident| $body:expr) => {
        with_tile_rows!($count, $rows, $body, 1 2 3 4 5 6)
    };
    ($count:expr, $rows:ident, $body:expr, $($each:literal)*) => {
        match $count {
            $($each => { const $rows: usize = $each; $body })*
            count => unreachable!("a tile of {count} rows"),
        }
    };
}

pub(crate) use {vectorized, with_stored, with_tile_rows};

#[cfg(test)]
mod tests {
    use super::*;

    fn widens_every_value<W: Stored>() {
        let all: Vec<u16> = (0..=u16::MAX).collect();
        for row in bytemuck::cast_slice::<_, [W; PANEL]>(&all) {
            for lanes in
                [vectorized!(|simd| W::widen_lanes(simd, row)), W::widen_lanes(pulp::Scalar, row)]
            {
                for (column, got) in lanes.0.into_iter().enumerate() {
                    let want = row[W::place(column)].widen();
                    assert!(
                        got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(),
                        "{want}"
                    );
                }
            }
        }
    }

    #[test]
    fn widening_is_exact() {
        widens_every_value::<f16>();
        widens_every_value::<bf16>();
    }
}
