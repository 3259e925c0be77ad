//! A matrix, or a stack of them, in the device's own memory. `weights.cuh` describes the layouts.

use anyhow::Result;
use mlx_rs::{Array, Dtype, ops};

use crate::cuda::{Card, Kernel, Source};
use crate::matmul::reading::{Reading, upload_codes};
use crate::matmul::stack;
use crate::quantized::Rows;
use crate::tensor::dims;
use crate::{Backend, Factors, Float, Format, Scheme, Tensor};

/// The rows of a strip.
pub const STRIP: usize = 16;
/// The bytes of a chunk of one token.
pub const CHUNK_BYTES: usize = 128;
/// Tensor cores take rows of a multiple of this many inputs.
pub const WIDTH_STEP: usize = 8;
/// The most chunks that a kernel loads at once, and so may read past the last unit.
pub const MAX_CHUNKS: usize = 8;

/// A block's scale is this much less than its row's largest, or the block counts as zeros.
const LEAST_SCALE_RATIO: f32 = 1e-20;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Floats,
    Fp8,
    BlockFp8,
    Affine,
    Table,
    /// FP8 where FP8 tensor cores cannot take it.
    WidenedFp8,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub form: Form,
    pub inputs: usize,
    pub float: Float,
    scheme: Option<Scheme>,
    has_offsets: bool,
}

pub struct Weights {
    pub layout: Layout,
    /// The number of outputs of each matrix.
    pub outputs: usize,
    /// The inputs before any padding.
    pub width: usize,
    /// `[rows, inputs]`, unless the codes are packed.
    pub plain: Array,
    /// The units, or the scale of each row of [`Form::Fp8`]. Unused for floats.
    pub units: Array,
}

impl Layout {
    pub fn new(backend: &Backend, format: Option<Format>, inputs: usize) -> Self {
        let (float, scheme) = (backend.float(), format.map(|format| format.scheme));
        let takes_fp8 = Card::get().is_ok_and(|card| card.arch >= Card::ADA)
            && float != Float::F32
            && inputs.is_multiple_of(16);
        let form = match scheme {
            None => Form::Floats,
            Some(Scheme::Fp8 { group: None }) if takes_fp8 => Form::Fp8,
            Some(Scheme::Fp8 { group: Some(CHUNK_BYTES) }) if takes_fp8 => Form::BlockFp8,
            Some(Scheme::Fp8 { .. }) => Form::WidenedFp8,
            Some(Scheme::Affine { .. }) => Form::Affine,
            Some(_) => Form::Table,
        };
        let is_centred = |format: Format| {
            matches!(format.factors, Factors::Scales(_) | Factors::Nested { has_bias: false })
        };
        let has_offsets = form == Form::Affine && !format.is_some_and(is_centred);
        Self { form, inputs, float, scheme, has_offsets }
    }

    /// Whether the tokens are rounded to FP8 too.
    pub fn is_fp8(self) -> bool {
        matches!(self.form, Form::Fp8 | Form::BlockFp8)
    }

    pub fn is_packed(self) -> bool {
        self.form != Form::Floats && !self.is_fp8()
    }

    /// The size of a token, and of a row of weights that is not packed.
    pub fn plain_bytes(self) -> usize {
        self.inputs * if self.is_fp8() { 1 } else { self.float.bytes() }
    }

    /// The size of `Unit`, or zero if there are none.
    pub fn unit_bytes(self) -> usize {
        let factors = self.chunk().div_ceil(self.group()) * (1 + usize::from(self.has_offsets));
        match self.form {
            Form::Floats | Form::Fp8 => 0,
            Form::BlockFp8 => STRIP * size_of::<f32>(),
            _ => STRIP * (self.chunk() * self.bits() / 8 + factors * self.float.bytes()),
        }
    }

    /// The memory that each row takes.
    pub fn row_bytes(self) -> usize {
        let plain = if self.is_packed() { 0 } else { self.plain_bytes() };
        let scale = if self.form == Form::Fp8 { size_of::<f32>() } else { 0 };
        plain + scale + self.chunks() * self.unit_bytes() / STRIP
    }

    /// The constants of `weights.cuh`.
    pub fn constants(self) -> Vec<String> {
        // A table holds bytes, so levels with halves are doubled.
        let levels = self.scheme.and_then(Scheme::levels).unwrap_or_default();
        let step = if levels.iter().any(|level| level.fract() != 0.0) { 0.5 } else { 1.0 };
        let table = u128::from_le_bytes(levels.map(|level| (level / step + 128.0) as u8));
        vec![
            format!("FORM = {}, BITS = {}, GROUP = {}", self.form as u8, self.bits(), self.group()),
            format!("UNIT_BYTES = {}", self.unit_bytes()),
            format!("HAS_OFFSETS = {}", self.has_offsets),
            format!("LOW_LEVELS = {}ull, HIGH_LEVELS = {}ull", table as u64, table >> 64),
            format!("LEVEL_STEP = {step:e}"),
        ]
    }

    fn bits(self) -> usize {
        self.scheme.map_or(16, Scheme::bits)
    }

    pub fn group(self) -> usize {
        match self.scheme {
            // Any group that is longer than the row will do, and one text then serves all widths.
            None | Some(Scheme::Fp8 { group: None }) => 1 << 30,
            Some(scheme) => scheme.group(self.inputs),
        }
    }

    /// The inputs of a chunk.
    fn chunk(self) -> usize {
        match self.form {
            Form::Floats => CHUNK_BYTES / self.float.bytes(),
            Form::Fp8 | Form::BlockFp8 => CHUNK_BYTES,
            _ => CHUNK_BYTES / size_of::<u16>(),
        }
    }

    fn chunks(self) -> usize {
        self.inputs.div_ceil(self.chunk())
    }
}

impl Weights {
    /// Loads all the parts' rows, which have one format, as this many matrices.
    pub fn load(backend: &Backend, parts: &[Tensor], matrices: usize) -> Result<Self> {
        let layout = Layout::new(backend, parts[0].format(), parts[0].shape[1]);
        if layout.form == Form::Floats {
            return Self::floats(backend, stack(backend, parts)?, matrices);
        }
        let rows: usize = parts.iter().map(|part| part.shape[0]).sum();
        let outputs = rows / matrices;
        let (read, reading) = Reading::of(backend, parts)?;
        let [codes, scales, biases] = upload(layout, read, reading.count)?;
        let (codes, scales) = (reading.codes(codes)?, reading.factors(scales)?);
        let biases = reading.factors(biases)?;
        let units = match layout.form {
            Form::Fp8 => scales,
            _ => pack(layout, [&codes, &scales, &biases], matrices, outputs)?,
        };
        units.eval()?;
        // Without this, MLX would reuse the managed memory that loading has freed.
        backend.release_cache()?;
        let units = on_device(units)?;
        let plain = if layout.is_packed() { units.clone() } else { on_device(codes)? };
        backend.release_cache()?;
        Ok(Self { layout, outputs, width: layout.inputs, plain, units })
    }

    /// Takes `[rows, inputs]` of floats, and pads rows that tensor cores could not take.
    pub fn floats(backend: &Backend, rows: Array, matrices: usize) -> Result<Self> {
        let (outputs, width) = (rows.dim(0) as usize / matrices, rows.dim(1) as usize);
        let layout = Layout::new(backend, None, width.next_multiple_of(WIDTH_STEP));
        let plain = padded(&rows, layout.inputs)?;
        plain.eval()?;
        Ok(Self { layout, outputs, width, units: plain.clone(), plain })
    }

    /// The memory of the codes or floats, as another type.
    pub fn words(&self) -> Result<Array> {
        let words = self.plain.view_dtype(Dtype::Uint32)?;
        words.eval()?;
        Ok(words)
    }
}

/// Appends zeros to each row, up to this width.
pub fn padded(rows: &Array, width: usize) -> Result<Array> {
    if rows.dim(1) as usize == width {
        return Ok(rows.clone());
    }
    let zeros = ops::zeros_dtype(&[rows.dim(0), width as i32 - rows.dim(1)], rows.dtype())?;
    Ok(ops::concatenate(&[rows, &zeros], 1)?)
}

/// The codes, scales and biases, each with `count` rows.
fn upload(layout: Layout, mut rows: Rows, count: usize) -> Result<[Array; 3]> {
    if layout.form == Form::BlockFp8 {
        clear_tiny_blocks(&mut rows, layout.chunks());
    }
    let shape = |length: usize| dims([count, length / count]);
    let floats = |values: &[f32]| Array::from_slice(values, &shape(values.len()));
    let scales = floats(&rows.scales);
    let biases = if layout.has_offsets { floats(&rows.biases) } else { scales.clone() };
    Ok([upload_codes(&rows.packed, count)?, scales, biases])
}

/// Sums are kept in units of the current block's scale, so no scale may be zero or nearly so.
fn clear_tiny_blocks(Rows { packed, scales, .. }: &mut Rows, blocks: usize) {
    for (codes, scales) in packed.chunks_mut(blocks * CHUNK_BYTES).zip(scales.chunks_mut(blocks)) {
        let largest = scales.iter().fold(LEAST_SCALE_RATIO, |most, scale| most.max(scale.abs()));
        for (codes, scale) in codes.chunks_mut(CHUNK_BYTES).zip(scales) {
            if scale.abs() <= largest * LEAST_SCALE_RATIO {
                codes.fill(0);
                *scale = largest;
            }
        }
    }
}

fn pack(layout: Layout, arrays: [&Array; 3], matrices: usize, outputs: usize) -> Result<Array> {
    let kernel = Kernel::new(Source {
        name: "pack",
        code: concat!(include_str!("weights.cuh"), include_str!("pack.cu")),
        float: layout.float,
        constants: &layout.constants(),
        ..Source::default()
    })?;
    let (strips, words) = (matrices * outputs.div_ceil(STRIP), layout.unit_bytes() / 4);
    let output = (&dims([strips * layout.chunks(), words])[..], Dtype::Uint32);
    let [units] = kernel.launch_with([strips, 1], arrays, [output], &[outputs, layout.inputs])?;
    let padding = ops::zeros_dtype(&dims([MAX_CHUNKS, words]), Dtype::Uint32)?;
    Ok(ops::concatenate(&[units, padding], 0)?)
}

/// Copies an array out of any managed memory, by splitting and rejoining it.
fn on_device(array: Array) -> Result<Array> {
    let copy = ops::concatenate(&array.split_at_indices(&[1], 0)?, 0)?;
    copy.eval()?;
    Ok(copy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_with_no_scale_becomes_zeros_and_the_rest_stay() {
        let scales = vec![0.5, 0.0, 1e-30, 0.0, 0.0, 0.0];
        let mut rows = Rows { packed: vec![7; 6 * CHUNK_BYTES], scales, ..Rows::default() };
        clear_tiny_blocks(&mut rows, 3);
        assert_eq!(rows.scales[..3], [0.5; 3]);
        assert!(rows.scales.iter().all(|&scale| scale > 0.0));
        assert_eq!(rows.packed, [vec![7; CHUNK_BYTES], vec![0; 5 * CHUNK_BYTES]].concat());
    }
}
