//! What plain and quantised matmuls share on the CPU. Both keep weights in panels of
//! sixteen outputs.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype};

use super::floats::Panels;
use super::fp8::Fp8Panels;
use super::integer::CodePanels;
use super::sorted::SortedOnCpu;
use super::{Matrix, runs_of_one_format};
use crate::cpu::{
    Disjoint, Lanes, MAX_TILE_ROWS, PANEL, PagedBytes, Workers, node, prefetch, with_stored,
};
use crate::quantized::Rows;
use crate::tensor::dims;
use crate::{Format, Scheme, Tensor};

/// A thread takes about this much of the weights and of the input, so both stay in its L2 cache.
pub const PIECE_BYTES: usize = 256 << 10;

/// A core reads memory about a third faster in this many long streams than in one.
pub const STREAMS: usize = 4;

/// A matrix on the host, outside MLX's graph.
pub trait CpuMatmul: Send + Sync {
    /// `[outputs, inputs]`.
    fn shape(&self) -> [usize; 2];

    /// `y = x · Wᵀ + bias`.
    fn multiply(&self, x: &[f32], y: &mut [f32], workers: &Workers);

    /// See [`Matrix::apply_finely`].
    fn multiply_finely(&self, x: &[f32], y: &mut [f32], workers: &Workers) {
        self.multiply(x, y, workers)
    }

    fn row(&self, id: usize, row: &mut [f32]);
}

/// Loads the stacked parts for the CPU.
pub fn product(
    parts: &[Tensor],
    bias: Option<Vec<f32>>,
    workers: &Workers,
) -> Result<Arc<dyn CpuMatmul>> {
    let load = |(parts, bias)| uniform_product(parts, bias, workers);
    let mut runs = runs_of_one_format(parts, bias).map(load).collect::<Result<Vec<_>>>()?;
    Ok(if runs.len() == 1 { runs.remove(0) } else { Arc::new(SideBySide(runs)) })
}

fn uniform_product(
    parts: &[Tensor],
    bias: Option<Vec<f32>>,
    workers: &Workers,
) -> Result<Arc<dyn CpuMatmul>> {
    let matrix: Arc<dyn CpuMatmul> = match parts[0].format() {
        Some(format @ Format { scheme: Scheme::Fp8 { .. }, .. }) => {
            Arc::new(Fp8Panels::load(parts, format, bias, workers)?)
        }
        Some(format) => Arc::new(CodePanels::load(parts, format, bias, workers)?),
        None => {
            with_stored!(parts[0].float, |W| Arc::new(Panels::<W>::load(parts, bias, workers)?))
        }
    };
    Ok(match parts[0].order() {
        Some(order) => Arc::new(SortedOnCpu { matrix, order: order.clone() }),
        None => matrix,
    })
}

/// The memory that a quantised row takes.
pub fn row_bytes(format: Format, width: usize) -> usize {
    match format.scheme {
        Scheme::Fp8 { .. } => format.row_bytes(width),
        _ => CodePanels::row_bytes(format, width),
    }
}

/// Matrices in different formats. MLX could join their outputs, but only on another thread.
struct SideBySide(Vec<Arc<dyn CpuMatmul>>);

impl SideBySide {
    fn join(&self, x: &[f32], y: &mut [f32], workers: &Workers, multiply: Multiply) {
        let ([outputs, inputs], mut first) = (self.shape(), 0);
        for run in &self.0 {
            let [width, _] = run.shape();
            let mut own = vec![0.0; x.len() / inputs * width];
            multiply(&**run, x, &mut own, workers);
            for (y, own) in y.chunks_mut(outputs).zip(own.chunks(width)) {
                y[first..][..width].copy_from_slice(own);
            }
            first += width;
        }
    }
}

impl CpuMatmul for SideBySide {
    fn shape(&self) -> [usize; 2] {
        [self.0.iter().map(|run| run.shape()[0]).sum(), self.0[0].shape()[1]]
    }

    fn multiply(&self, x: &[f32], y: &mut [f32], workers: &Workers) {
        self.join(x, y, workers, CpuMatmul::multiply);
    }

    fn multiply_finely(&self, x: &[f32], y: &mut [f32], workers: &Workers) {
        self.join(x, y, workers, CpuMatmul::multiply_finely);
    }

    fn row(&self, mut id: usize, row: &mut [f32]) {
        for run in &self.0 {
            match id.checked_sub(run.shape()[0]) {
                Some(rest) => id = rest,
                None => return run.row(id, row),
            }
        }
    }
}

pub struct InGraph {
    pub product: Arc<dyn CpuMatmul>,
    pub workers: Arc<Workers>,
}

type Multiply = fn(&(dyn CpuMatmul + 'static), &[f32], &mut [f32], &Workers);

impl InGraph {
    fn project(&self, x: &Array, multiply: Multiply) -> Result<Array> {
        let (product, workers) = (self.product.clone(), self.workers.clone());
        let [outputs, inputs] = dims(product.shape());
        ensure!(x.shape()[1..] == [inputs], "cannot project {:?}", x.shape());
        let [y] = node([x], [(&[x.dim(0), outputs], Dtype::Float32)], move |[x], [y]| {
            multiply(&*product, x.read(), y.write(), &workers)
        })?;
        Ok(y)
    }
}

impl Matrix for InGraph {
    fn apply(&self, x: &Array) -> Result<Array> {
        self.project(x, CpuMatmul::multiply)
    }

    fn apply_finely(&self, x: &Array) -> Result<Array> {
        self.project(x, CpuMatmul::multiply_finely)
    }

    fn rows(&self, ids: &Array) -> Result<Array> {
        let (product, workers) = (self.product.clone(), self.workers.clone());
        let [_, inputs] = product.shape();
        let shape = [ids.dim(0), inputs as i32];
        let [rows] = node([ids], [(&shape, Dtype::Float32)], move |[ids], [rows]| {
            let ids = ids.read::<u32>();
            workers.fill_rows(rows.write(), inputs, |token, row| {
                product.row(ids[token] as usize, row)
            });
        })?;
        Ok(rows)
    }
}

/// A matmul's result, which threads fill a tile at a time.
pub struct Outputs<'a> {
    values: Disjoint<'a, f32>,
    address: usize,
    width: usize,
}

impl<'a> Outputs<'a> {
    pub fn new(values: &'a mut [f32], width: usize) -> Self {
        Self { address: values.as_ptr().addr(), values: Disjoint::new(values), width }
    }

    /// A tile's rows lie far apart, and a store that misses the cache holds up those behind it.
    #[inline(always)]
    pub fn prefetch(&self, token: usize, panel: usize) {
        let first = token * self.width + panel * PANEL;
        for output in [first, first + PANEL - 1] {
            prefetch(std::ptr::without_provenance(self.address + output * size_of::<f32>()));
        }
    }

    /// Stores one panel of the tokens from `token` on.
    ///
    /// # Safety
    /// No other thread may store this panel of these tokens.
    #[inline(always)]
    pub unsafe fn store<const ROWS: usize>(
        &self,
        token: usize,
        panel: usize,
        sums: &[Lanes; ROWS],
    ) {
        let column = panel * PANEL;
        let width = PANEL.min(self.width - column);
        // SAFETY: the caller guarantees that no other thread stores these outputs.
        let place = |row: usize, width: usize| unsafe {
            let start = (token + row) * self.width + column;
            self.values.part(start..start + width)
        };
        // A constant length compiles to a few stores, where any other would be a call.
        if width == PANEL {
            for (row, sums) in sums.iter().enumerate() {
                place(row, PANEL).copy_from_slice(&sums.0);
            }
        } else {
            for (row, sums) in sums.iter().enumerate() {
                store_part(place(row, width), *sums);
            }
        }
    }
}

/// If this were inlined, the compiler would merge both kinds of store into the call.
#[cold]
#[inline(never)]
fn store_part(outputs: &mut [f32], sums: Lanes) {
    outputs.copy_from_slice(&sums.0[..outputs.len()]);
}

/// Allocates `count` zeroed panels, and calls `fill` on each.
pub fn map_panels(
    count: usize,
    bytes: usize,
    workers: &Workers,
    fill: impl Fn(usize, &mut [u8]) -> Result<()> + Sync,
) -> Result<PagedBytes> {
    let mut memory = PagedBytes::zeroed(count * bytes)?;
    let panels = Disjoint::new(&mut memory[..]);
    let results = workers.map(count, |index| {
        // SAFETY: each piece has its own panel.
        fill(index, unsafe { panels.part(index * bytes..(index + 1) * bytes) })
    });
    results.into_iter().collect::<Result<()>>()?;
    Ok(memory)
}

/// Maps `rows` of the stacked parts to the parts that hold them, and the rows within each.
pub fn rows_of_parts(
    parts: &[Tensor],
    rows: Range<usize>,
) -> impl Iterator<Item = (&Tensor, Range<usize>)> {
    let mut end = 0;
    parts.iter().filter_map(move |part| {
        let start = end;
        end += part.shape[0];
        let wanted = rows.start.max(start)..rows.end.min(end);
        (!wanted.is_empty()).then(|| (part, wanted.start - start..wanted.end - start))
    })
}

/// Reads the codes of one panel of the stacked parts.
pub fn read_panel(parts: &[Tensor], index: usize) -> Result<Rows> {
    let mut rows = Rows::default();
    for (part, wanted) in rows_of_parts(parts, index * PANEL..(index + 1) * PANEL) {
        part.read_codes(wanted, &mut rows)?;
    }
    Ok(rows)
}

/// The bias of each panel: zeros if there is none.
pub fn starting_sums(bias: Option<Vec<f32>>, outputs: usize) -> Vec<Lanes> {
    let mut starts = vec![Lanes::default(); outputs.div_ceil(PANEL)];
    if let Some(bias) = bias {
        bytemuck::cast_slice_mut(&mut starts)[..outputs].copy_from_slice(&bias);
    }
    starts
}

/// Into how many parts to cut the panels, and the tokens.
pub fn pieces(
    panels: usize,
    weight_bytes: usize,
    tokens: usize,
    input_bytes: usize,
    workers: &Workers,
) -> [usize; 2] {
    let across = weight_bytes.div_ceil(PIECE_BYTES).next_multiple_of(workers.count());
    [across.min(panels), input_bytes.div_ceil(PIECE_BYTES).min(tokens.div_ceil(4 * MAX_TILE_ROWS))]
}

/// Some panels that are read at once, each from a stream of its own.
#[derive(Clone, Copy)]
pub struct Streams {
    pub first: usize,
    pub stride: usize,
    pub count: usize,
}

impl Streams {
    /// Cuts `panels` into up to [`STREAMS`] runs, and takes the next panel of each in turn.
    pub fn over(panels: Range<usize>) -> impl Iterator<Item = Self> {
        let (stride, end) = (panels.len().div_ceil(STREAMS), panels.end);
        let next = move |first| Self { first, stride, count: (end - first).div_ceil(stride) };
        panels.take(stride).map(next)
    }

    #[inline(always)]
    pub fn panels(self) -> impl Iterator<Item = usize> {
        (0..self.count).map(move |stream| self.first + stream * self.stride)
    }
}

/// One of `parts` nearly equal parts of `whole`. The larger come first, so threads end together.
pub fn share(whole: Range<usize>, parts: usize, part: usize) -> Range<usize> {
    let start = |part: usize| whole.len() / parts * part + part.min(whole.len() % parts);
    whole.start + start(part)..whole.start + start(part + 1)
}
