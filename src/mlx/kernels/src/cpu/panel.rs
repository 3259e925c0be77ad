//! The one inner loop of matmul and attention: a few rows times a panel of sixteen columns.

use bytemuck::{Pod, Zeroable};
use pulp::Simd;

use super::{Stored, from_fn};

pub const PANEL: usize = 16;
pub const CACHE_LINE: usize = 64;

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
    if size_of::<S::f32s>() == size_of::<f32>() {
        for (sums, row) in sums.iter_mut().zip(rows) {
            sums.iter_mut()
                .zip(panels)
                .for_each(|(sums, panel)| accumulate_plainly(sums, row, panel));
        }
        return;
    }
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

/// The fallback without SIMD. It is not inlined: a copy for every tile would double compile time.
#[inline(never)]
fn accumulate_plainly<W: Stored>(sums: &mut Lanes, row: &[f32], panel: &[[W; PANEL]]) {
    for (factor, columns) in row.iter().zip(panel) {
        for (sum, column) in sums.0.iter_mut().zip(W::widen_lanes(pulp::Scalar, columns).0) {
            *sum += factor * column;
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
        let whole = Self::spread_over(panel, 1);
        Self { next: whole.next.wrapping_add(8 * CACHE_LINE), ..whole }
    }

    /// Prefetches all of a panel in this many calls of [`accumulate`], if moved on [`Self::after`] each.
    #[inline(always)]
    pub fn spread_over<W>(panel: &[[W; PANEL]], calls: usize) -> Self {
        let step = (PREFETCH_EVERY * size_of::<[W; PANEL]>()).div_ceil(calls);
        Self { next: panel.as_ptr().cast(), step }
    }

    /// Where it stands after a call of [`accumulate`] of this depth.
    #[inline(always)]
    pub fn after(self, depth: usize) -> Self {
        Self { next: self.next.wrapping_add(depth / PREFETCH_EVERY * self.step), ..self }
    }

    #[inline(always)]
    fn advance(&mut self) {
        prefetch(self.next);
        self.next = self.next.wrapping_add(self.step);
    }
}

#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch of any address is harmless.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch of any address is harmless. Rust's intrinsic for it is not stable yet.
    unsafe {
        let address = address.addr();
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
}

/// One row of a panel in f32: one AVX-512 vector, two AVX2 vectors, or four of NEON.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Lanes(pub [f32; PANEL]);

impl Lanes {
    /// `self += other * factor`.
    #[inline(always)]
    pub fn add_scaled<S: Simd>(&mut self, simd: S, factor: f32, other: &Self) {
        for (own, &other) in self.vectors_mut::<S>().iter_mut().zip(other.vectors::<S>()) {
            *own = simd.mul_add_e_f32s(other, simd.splat_f32s(factor), *own);
        }
    }

    /// `self += a * b`.
    #[inline(always)]
    pub fn add_product<S: Simd>(&mut self, simd: S, a: &Self, b: &Self) {
        let pairs = a.vectors::<S>().iter().zip(b.vectors::<S>());
        for (own, (&a, &b)) in self.vectors_mut::<S>().iter_mut().zip(pairs) {
            *own = simd.mul_add_e_f32s(a, b, *own);
        }
    }

    #[inline(always)]
    pub fn times<S: Simd>(mut self, simd: S, other: &Self) -> Self {
        for (own, &other) in self.vectors_mut::<S>().iter_mut().zip(other.vectors::<S>()) {
            *own = simd.mul_f32s(*own, other);
        }
        self
    }

    #[inline(always)]
    pub fn scaled<S: Simd>(self, simd: S, factor: f32) -> Self {
        self.times(simd, &Self([factor; PANEL]))
    }

    #[inline(always)]
    pub fn plus<S: Simd>(mut self, simd: S, term: f32) -> Self {
        for own in self.vectors_mut::<S>() {
            *own = simd.add_f32s(*own, simd.splat_f32s(term));
        }
        self
    }

    /// The order of the additions depends on the processor, so only exact sums are the same on all.
    #[inline(always)]
    pub fn sum_of_whole_numbers<S: Simd>(self, simd: S) -> f32 {
        let vectors = self.vectors::<S>();
        let mut sum = vectors[0];
        for &vector in &vectors[1..] {
            sum = simd.add_f32s(sum, vector);
        }
        simd.reduce_sum_f32s(sum)
    }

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
    pub(super) fn vectors<S: Simd>(&self) -> &[S::f32s] {
        bytemuck::cast_slice(std::slice::from_ref(self))
    }

    #[inline(always)]
    pub(super) fn vectors_mut<S: Simd>(&mut self) -> &mut [S::f32s] {
        bytemuck::cast_slice_mut(std::slice::from_mut(self))
    }
}

/// The whole panel rows in a slab, from its first cache line on. MLX aligns to 8 bytes only.
pub fn aligned<W: Stored>(bytes: &mut [u8]) -> &mut [[W; PANEL]] {
    let skipped = bytes.as_ptr().align_offset(CACHE_LINE);
    let rows = (bytes.len() - skipped) / size_of::<[W; PANEL]>();
    bytemuck::cast_slice_mut(&mut bytes[skipped..][..rows * size_of::<[W; PANEL]>()])
}
