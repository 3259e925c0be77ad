//! The formats in which a weight is `(code - zero) * scale`: AWQ, GPTQ, and the whole numbers of
//! compressed-tensors.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use slabserve_files::Dtype;
use slabserve_kernels::{
    Factors, Grid, Integers, Number, Offsets, Packing, Quantized, Scheme, Tables,
};

use super::float_of;
use super::quantized::{Scales, Wanted, whole};

impl Wanted<'_> {
    pub fn of_signed_bytes(&self) -> Result<Quantized> {
        self.of_compressed_tensors(self.rows(self.name, Dtype::I8, 8)?, 8)
    }

    pub fn of_packed_rows(&self, name: &str) -> Result<Quantized> {
        let shape = &self.checkpoint.entry(name)?.shape;
        let bits = self.ensure_bits(name, self.bits_in(shape))?;
        self.of_compressed_tensors(self.rows(name, Dtype::I32, bits)?, bits)
    }

    fn of_compressed_tensors(&self, codes: Integers, bits: usize) -> Result<Quantized> {
        let (scales, name) = (self.scales(&self.suffixed("_scale"))?, self.suffixed("_zero_point"));
        let shape = [self.row_count(), self.inputs.div_ceil(scales.block[1])];
        let mut zeros = None;
        if !self.checkpoint.hints.is_symmetric.unwrap_or(!self.has(&name)) {
            ensure!(scales.block[0] == 1, "{name} must have a zero for each row");
            let (stored, dtype, packing) = match self.checkpoint.entry(&name)?.dtype {
                Dtype::I8 => (self.rows_of(shape[1]), Dtype::I8, Packing::Signed),
                _ => {
                    let words = (self.outputs * bits).div_ceil(32);
                    ensure!(
                        self.stack.is_empty() || words * 32 == self.outputs * bits,
                        "{name} is padded, which a stack may not be"
                    );
                    ([self.stack, &[words, shape[1]]].concat(), Dtype::I32, Packing::Columns)
                }
            };
            zeros =
                Some(Integers::new(self.checkpoint.bytes(&name, &stored, dtype)?, shape, packing));
        }
        let order = self.order(&self.suffixed("_g_idx"), scales.block[1])?;
        self.affine(codes, bits, scales, zeros, order)
    }

    /// AWQ packs each input's codes into words, and GPTQ each output's.
    pub fn of_awq_or_gptq(&self) -> Result<Quantized> {
        let (&Self { checkpoint, outputs, inputs, .. }, hints) = (self, &self.checkpoint.hints);
        let [name, zeros, order] = ["qweight", "qzeros", "g_idx"].map(|it| self.sibling(it));
        ensure!(self.stack.is_empty(), "{name} is a stack, and must be stored expert by expert");
        let less_one = hints.has_zeros_less_one.with_context(|| {
            format!("{name} needs a quantization_config for AWQ or GPTQ in config.json")
        })?;
        let rows = checkpoint.entry(&name)?.shape.first().copied().unwrap_or(0);
        let (bits, shape, packing, of_zeros) = if rows == inputs {
            (4, [inputs, outputs.div_ceil(8)], Packing::Awq, Packing::Awq)
        } else {
            let bits = self.ensure_bits(&name, self.bits_in(&[rows]))?;
            let of_zeros = Packing::ColumnsTransposed { less_one };
            (bits, [(inputs * bits).div_ceil(32), outputs], Packing::RowsTransposed, of_zeros)
        };
        let codes =
            Integers::new(checkpoint.bytes(&name, &shape, Dtype::I32)?, [outputs, inputs], packing);
        let scales = self.transposed_scales(&self.sibling("scales"))?;
        let (groups, words) = (inputs.div_ceil(scales.block[1]), (outputs * bits).div_ceil(32));
        if hints.has_order {
            checkpoint.entry(&order)?;
        }
        let order = self.order(&order, scales.block[1])?;
        let may_be_symmetric = hints.is_symmetric == Some(true);
        if may_be_symmetric && !self.has(&zeros) {
            return self.affine(codes, bits, scales, None, order);
        }
        let zeros = checkpoint.bytes(&zeros, &[groups, words], Dtype::I32)?;
        let is_symmetric =
            may_be_symmetric && are_in_the_middle(&zeros.read(0..outputs * bits / 8)?, bits);
        let zeros = (!is_symmetric).then(|| Integers::new(zeros, [outputs, groups], of_zeros));
        self.affine(codes, bits, scales, zeros, order)
    }

    /// Finds `[groups, outputs]` of scales.
    fn transposed_scales(&self, name: &str) -> Result<Scales> {
        let (stored, hinted) = (self.checkpoint.entry(name)?, &self.checkpoint.hints.blocks);
        let groups = |group: usize| self.inputs.div_ceil(group);
        let mut sizes = hinted.iter().map(|block| block[1]).chain([self.inputs]);
        let usual = hinted.first().map_or(self.inputs, |block| block[1]);
        let group = sizes.find(|&it| stored.shape.first() == Some(&groups(it))).unwrap_or(usual);
        let bytes = self.checkpoint.bytes(name, &[groups(group), self.outputs], stored.dtype)?;
        let float =
            float_of(stored.dtype).with_context(|| format!("{name} is {}", stored.dtype))?;
        let (number, block) = (Number::Float(float), [1, group]);
        let grid = Grid::new(bytes, number, [self.outputs, self.inputs], block).transposed(1);
        Ok(Scales { grid, number, block })
    }

    fn affine(
        &self,
        codes: Integers,
        bits: usize,
        Scales { grid, number, block }: Scales,
        zeros: Option<Integers>,
        order: Option<Arc<[u32]>>,
    ) -> Result<Quantized> {
        let Number::Float(float) = number else {
            bail!("the scales of {} are no floats", self.name)
        };
        let factors = if zeros.is_some() { Factors::ZeroPoints } else { Factors::Scales };
        let scheme = Scheme::affine(bits, Scheme::common_group(block[1], self.inputs));
        let scheme = scheme.with_context(|| {
            format!("cannot use {}, whose rows have {} weights", self.name, self.inputs)
        })?;
        let offsets = zeros.map_or(Offsets::None, Offsets::Zeros);
        Ok(whole(
            scheme.with(factors(float)),
            Tables { offsets, ..Tables::new(codes, grid) },
            order,
        ))
    }

    fn ensure_bits(&self, name: &str, bits: usize) -> Result<usize> {
        let (shape, wanted) = (&self.checkpoint.entry(name)?.shape, self.rows_of(self.inputs));
        Scheme::affine(bits, 32).map(|_| bits).with_context(|| {
            format!("{name} has shape {shape:?}, and config.json implies {wanted:?} of weights")
        })
    }

    /// Reads the group of each input. Returns the inputs sorted by group, unless they are so already.
    fn order(&self, name: &str, group: usize) -> Result<Option<Arc<[u32]>>> {
        if !self.has(name) {
            return Ok(None);
        }
        let bytes =
            self.checkpoint.bytes(name, &[self.inputs], Dtype::I32)?.read(0..4 * self.inputs)?;
        let groups = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes));
        // compressed-tensors leaves a table that it does not use full of -1.
        if groups.iter().all(|&it| it == u32::MAX) {
            return Ok(None);
        }
        let mut order = Vec::from_iter(0..self.inputs as u32);
        order.sort_by_key(|&input| groups[input as usize]);
        ensure!(
            order.iter().enumerate().all(|(at, &it)| groups[it as usize] as usize == at / group),
            "{name} does not give {group} inputs to each group"
        );
        Ok((!groups.is_sorted()).then(|| order.into()))
    }
}

/// Whether all these packed zeros are the middle code, or all are one less. Some symmetric files
/// are labelled with the wrong version of GPTQ, so the label cannot tell which to expect.
fn are_in_the_middle(packed: &[u8], bits: usize) -> bool {
    let bit = |at: usize| usize::from(packed[at / 8] >> (at % 8) & 1);
    let are_all =
        |zero: usize| (0..8 * packed.len().min(256)).all(|at| bit(at) == zero >> (at % bits) & 1);
    are_all(1 << (bits - 1)) || are_all((1 << (bits - 1)) - 1)
}
