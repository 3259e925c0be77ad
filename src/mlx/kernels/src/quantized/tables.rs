//! Codes and factors that lie in separate tensors. The tools that write safetensors differ only in
//! how each of those is laid out.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::OnceLock;

use anyhow::{Result, anyhow};

use super::numbers::{from_fp8, power_of_two};
use super::{Bytes, Codes, Factors, Format, Quantized, Rows, Scheme};
use crate::Float;
use crate::cpu::{Stored, with_stored};

#[derive(Debug)]
pub struct Tables {
    pub codes: Integers,
    pub scales: Grid,
    /// What multiplies the scales: nothing, one number, or one for each matrix of a stack.
    pub global_scales: Vec<f32>,
    pub offsets: Offsets,
}

#[derive(Debug)]
pub enum Offsets {
    /// An affine scheme's middle code is zero, and other schemes need no offset.
    None,
    Biases(Grid),
    /// The code that is zero, for each of the scales.
    Zeros(Integers),
}

/// A table of numbers with as many bits as the codes have, and a row for each output.
#[derive(Debug)]
pub struct Integers {
    contents: Contents,
    shape: [usize; 2],
    packing: Packing,
}

/// Numbers fill 32-bit words from the lowest bit up. The shapes are those of the stored words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// `[outputs, words]`.
    Rows,
    /// `[outputs, columns]` of signed bytes, each less than its number by the middle code.
    Signed,
    /// `[matrices, columns, outputs]` of bytes.
    BytesTransposed { outputs: usize },
    /// `[words, outputs]`: GPTQ's codes.
    RowsTransposed,
    /// `[words, columns]`: the zeros of compressed-tensors.
    Columns,
    /// `[columns, words]`: GPTQ's zeros, which its first version stores less one.
    ColumnsTransposed { less_one: bool },
    /// The same, with the even outputs of each word before its odd ones.
    Awq,
}

/// A table of scales or biases, each of which serves a block of the weights.
#[derive(Debug)]
pub struct Grid {
    contents: Contents,
    number: Number,
    /// The outputs and inputs of each matrix, of which there may be a stack.
    matrix: [usize; 2],
    /// The outputs and inputs of a block. Those at a matrix's edges may be smaller.
    block: [usize; 2],
    /// The number of matrices, if each one's table is stored with its inputs first.
    transposed: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    Float(Float),
    E4m3,
    E8m0,
}

/// A tensor's bytes. If a row is spread all over them, they are read once, and kept until the
/// matrix has loaded.
#[derive(Debug)]
struct Contents {
    bytes: Bytes,
    whole: OnceLock<Result<Vec<u8>>>,
}

impl Contents {
    fn new(bytes: Bytes) -> Self {
        Self { bytes, whole: OnceLock::new() }
    }

    fn whole(&self, length: usize) -> Result<&[u8]> {
        let whole = self.whole.get_or_init(|| self.bytes.read(0..length));
        whole.as_deref().map_err(|error| anyhow!("{error:#}"))
    }
}

impl Tables {
    pub fn new(codes: Integers, scales: Grid) -> Self {
        Self { codes, scales, global_scales: Vec::new(), offsets: Offsets::None }
    }

    /// Reads a stack of FP8 matrices, each `[rows, columns]`, as their transposes. A block's scale
    /// serves either way round. Returns `None` for other tables.
    pub(super) fn transposed(&self, format: Format, shape: [usize; 3]) -> Option<Quantized> {
        let ([count, rows, columns], Grid { number, matrix, block, .. }) = (shape, &self.scales);
        let is_fp8 = matches!(format.scheme, Scheme::Fp8 { .. });
        let is_whole = *matrix == [rows, columns] && self.codes.shape[0] == count * rows;
        // A scale for each stored row would be one for each weight of a transposed row.
        if !is_fp8 || !is_whole || block[0] == 1 {
            return None;
        }
        let [codes, scales] =
            [&self.codes.contents, &self.scales.contents].map(|it| it.bytes.clone());
        let codes = Integers::new(
            codes,
            [count * columns, rows],
            Packing::BytesTransposed { outputs: columns },
        );
        let scales =
            Grid::new(scales, *number, [columns, rows], [block[1], block[0]]).transposed(count);
        let codes = Codes::Tables(Box::new(Self::new(codes, scales)));
        Some(Quantized {
            format: Scheme::fp8(block[0], rows).with(format.factors),
            codes,
            order: None,
        })
    }

    fn global_scale(&self, row: usize) -> f32 {
        let own = self.global_scales.get(row / self.scales.matrix[0]);
        own.or(self.global_scales.first()).copied().unwrap_or(1.0)
    }

    pub(super) fn read(
        &self,
        whole: &Quantized,
        rows: Range<usize>,
        width: usize,
        into: &mut Rows,
    ) -> Result<()> {
        let scheme = whole.format.scheme;
        let (bits, group) = (scheme.bits(), scheme.group(width));
        match &whole.order {
            None if self.codes.packing == Packing::Rows => {
                into.packed.extend(self.codes.stored_rows(&rows, bits)?);
            }
            None => into.push_codes(&self.codes.read(rows.clone(), bits)?, bits),
            Some(order) => {
                for row in self.codes.read(rows.clone(), bits)?.chunks(width) {
                    into.push_codes(
                        &Vec::from_iter(order.iter().map(|&it| row[it as usize])),
                        bits,
                    );
                }
            }
        }
        let mut scales = self.scales.read(rows.clone(), group)?;
        for (row, scales) in rows.clone().zip(scales.chunks_mut(width / group)) {
            let global = self.global_scale(row);
            scales.iter_mut().for_each(|scale| *scale *= global);
        }
        match &self.offsets {
            Offsets::None => {}
            Offsets::Biases(biases) => into.biases.extend(biases.read(rows.clone(), group)?),
            Offsets::Zeros(table) => {
                let (zeros, repeats) =
                    (table.read(rows.clone(), bits)?, self.scales.repeats(group));
                for (zeros, scales) in
                    zeros.chunks(table.shape[1]).zip(scales.chunks(width / group))
                {
                    for (&zero, scales) in zeros.iter().zip(scales.chunks(repeats)) {
                        into.biases.extend(scales.iter().map(|scale| -f32::from(zero) * scale));
                    }
                }
            }
        }
        into.scales.extend(scales);
        if whole.format.factors == Factors::Fp8 {
            into.units.extend(rows.map(|row| [self.global_scale(row), 0.0]));
        }
        Ok(())
    }
}

impl Integers {
    /// `shape` counts numbers, as `[outputs, columns]`.
    pub fn new(bytes: Bytes, shape: [usize; 2], packing: Packing) -> Self {
        Self { contents: Contents::new(bytes), shape, packing }
    }

    fn stored_rows(&self, rows: &Range<usize>, bits: usize) -> Result<Vec<u8>> {
        let bytes = self.shape[1] * bits / 8;
        self.contents.bytes.read(rows.start * bytes..rows.end * bytes)
    }

    fn words(&self, count: usize) -> Result<impl Fn(usize) -> [u8; 4]> {
        let words = self.contents.whole(4 * count)?.as_chunks().0;
        Ok(move |at: usize| words[at])
    }

    /// Reads these rows, with a byte for each number.
    fn read(&self, rows: Range<usize>, bits: usize) -> Result<Vec<u8>> {
        let [outputs, columns] = self.shape;
        let packed = match self.packing {
            Packing::Rows => self.stored_rows(&rows, bits)?,
            Packing::Signed => {
                let bytes = self.stored_rows(&rows, 8)?.into_iter();
                return Ok(bytes.map(|it| it.wrapping_add(1 << (bits - 1))).collect());
            }
            Packing::BytesTransposed { outputs: height } => {
                let bytes = self.contents.whole(outputs * columns)?;
                let start = |row: usize| row / height * height * columns + row % height;
                let row = |row| bytes[start(row)..].iter().step_by(height).take(columns).copied();
                rows.flat_map(row).collect()
            }
            Packing::RowsTransposed => {
                let count = columns * bits / 32;
                let word = &self.words(count * outputs)?;
                let row = |row| (0..count).map(move |at| word(at * outputs + row));
                rows.flat_map(row).collect::<Vec<_>>().into_flattened()
            }
            _ => return self.read_across_words(rows, bits),
        };
        Ok(Rows { packed, ..Rows::default() }.codes(bits))
    }

    /// Reads rows whose numbers share their words with other rows.
    fn read_across_words(&self, rows: Range<usize>, bits: usize) -> Result<Vec<u8>> {
        let [outputs, columns] = self.shape;
        let count = (outputs * bits).div_ceil(32);
        let word = self.words(count * columns)?;
        let [down, across] =
            if self.packing == Packing::Columns { [columns, 1] } else { [1, count] };
        let added = u64::from(self.packing == Packing::ColumnsTransposed { less_one: true });
        let mut numbers = Vec::with_capacity(rows.len() * columns);
        // Neighbouring rows share words, which lie far apart, so they are gathered once.
        let (mut gathered, mut pairs) = (None, Vec::new());
        for row in rows {
            let place = match self.packing {
                Packing::Awq => row / 8 * 8 + row % 2 * 4 + row % 8 / 2,
                _ => row,
            };
            let (first, shift) = (place * bits / 32, place * bits % 32);
            if gathered.replace(first) != Some(first) {
                // A number of three bits may run on into the next word.
                let [low, high] = [first, (first + 1).min(count - 1)].map(|it| it * down);
                let read = |at| u64::from(u32::from_le_bytes(word(at)));
                let pair =
                    |column| read(low + column * across) | read(high + column * across) << 32;
                pairs = (0..columns).map(pair).collect();
            }
            let mask = (1 << bits) - 1;
            numbers.extend(pairs.iter().map(|it| ((it >> shift).wrapping_add(added) & mask) as u8));
        }
        Ok(numbers)
    }
}

impl Grid {
    pub fn new(bytes: Bytes, number: Number, matrix: [usize; 2], block: [usize; 2]) -> Self {
        Self { contents: Contents::new(bytes), number, matrix, block, transposed: None }
    }

    /// Says that the tables of `count` matrices are stored with their inputs first.
    pub fn transposed(self, count: usize) -> Self {
        Self { transposed: Some(count), ..self }
    }

    /// How many groups a whole block spans.
    fn repeats(&self, group: usize) -> usize {
        self.block[1].div_ceil(group)
    }

    /// Returns a value for each row and group. No group may span two blocks.
    fn read(&self, rows: Range<usize>, group: usize) -> Result<Vec<f32>> {
        let ([outputs, inputs], size) = (self.matrix, self.number.bytes());
        let [down, across] = [outputs.div_ceil(self.block[0]), inputs.div_ceil(self.block[1])];
        let strides = if self.transposed.is_some() { [1, down] } else { [across, 1] };
        let start_of =
            |row: usize| row / outputs * down * across + row % outputs / self.block[0] * strides[0];
        let (first, stored) = if let Some(count) = self.transposed {
            (0, Cow::from(self.contents.whole(count * down * across * size)?))
        } else {
            let (first, last) = (start_of(rows.start), start_of(rows.end.max(rows.start + 1) - 1));
            (first, Cow::from(self.contents.bytes.read(first * size..(last + across) * size)?))
        };
        let repeats = self.repeats(group);
        let places = Vec::from_iter((0..inputs / group).map(|it| it / repeats * strides[1]));
        let mut values = Vec::with_capacity(rows.len() * places.len());
        for row in rows {
            let line = &stored[(start_of(row) - first) * size..];
            values.extend(places.iter().map(|place| self.number.decode(&line[place * size..])));
        }
        Ok(values)
    }
}

impl Number {
    pub fn bytes(self) -> usize {
        if let Self::Float(float) = self { float.bytes() } else { 1 }
    }

    /// The value at the start of `bytes`.
    #[inline(always)]
    pub fn decode(self, bytes: &[u8]) -> f32 {
        match self {
            Self::Float(float) => with_stored!(float, |W| {
                bytemuck::pod_read_unaligned::<W>(&bytes[..size_of::<W>()]).widen()
            }),
            Self::E4m3 => from_fp8(bytes[0]),
            Self::E8m0 => power_of_two(bytes[0]),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::sync::Arc;

    use super::*;
    use crate::Tensor;

    /// Any bytes serve as codes and exponents, so the test reads those of its own source.
    #[test]
    fn a_stack_of_fp8_in_blocks_stays_packed_when_it_is_transposed() -> Result<()> {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/src/quantized/tables.rs");
        let (file, [count, rows, columns]) = (Arc::new(File::open(path)?), [2, 48, 40]);
        let bytes = |offset| Bytes { file: file.clone(), offset };
        let codes = Integers::new(bytes(0), [count * rows, columns], Packing::Rows);
        let scales = Grid::new(bytes(4), Number::E8m0, [rows, columns], [32, 16]);
        let codes = Codes::Tables(Box::new(Tables::new(codes, scales)));
        let whole = Quantized {
            format: Scheme::fp8(16, columns).with(Factors::Exponents),
            codes,
            order: None,
        };
        let stack = Tensor::from_codes(&[count, rows, columns], Float::F32, whole)?;

        let (before, transposed) = (stack.to_f32()?, stack.transposed()?);
        assert_eq!(transposed.scheme(), Some(Scheme::Fp8 { group: Some(16) }));
        for (at, value) in transposed.to_f32()?.into_iter().enumerate() {
            let (matrix, column, row) = (at / rows / columns, at / rows % columns, at % rows);
            assert_eq!(value, before[(matrix * rows + row) * columns + column]);
        }
        Ok(())
    }
}
