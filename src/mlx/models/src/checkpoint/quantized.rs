//! Finds a quantised matrix among a checkpoint's tensors. Their names, types and shapes tell its
//! format, so that formats may be mixed by module.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use slabserve_files::Dtype;
use slabserve_kernels::{
    Codes, Factors, Float, Format, Grid, Integers, Number, Offsets, Packing, Quantized, Scheme,
    Tables, Tensor,
};

use super::{Checkpoint, float_of};

/// MLX stores nvfp4's global scale times the largest code and the largest scale.
const MLX_GLOBAL_SCALE: f32 = 6.0 * 448.0;

/// A matrix, or a stack of them, that is wanted from a checkpoint.
pub struct Wanted<'a> {
    pub checkpoint: &'a Checkpoint,
    /// The name that it would have if it were plain.
    pub name: &'a str,
    /// The numbers of matrices, which for a lone one are none.
    pub stack: &'a [usize],
    pub outputs: usize,
    pub inputs: usize,
}

/// A table of scales, with what its type and shape have told.
pub struct Scales {
    pub grid: Grid,
    pub number: Number,
    /// The outputs and inputs that share a scale.
    pub block: [usize; 2],
}

impl Wanted<'_> {
    /// Returns `None` if the matrix is not stored quantised.
    pub fn find(&self) -> Result<Option<Tensor>> {
        let dtype = |name: &str| self.checkpoint.tensors.get(name).map(|it| it.dtype);
        let (packed, has_scale) = (self.suffixed("_packed"), self.has(&self.suffixed("_scale")));
        let whole = match (dtype(self.name), dtype(&packed)) {
            (Some(Dtype::U32), _) => self.of_mlx(),
            (Some(Dtype::F8_E4M3), _) => self.of_fp8(),
            (Some(Dtype::I8), _) if has_scale => self.of_signed_bytes(),
            (Some(Dtype::U8), _) if has_scale => self.of_fp4(self.name),
            (_, Some(Dtype::U8)) => self.of_fp4(&packed),
            (_, Some(_)) => self.of_packed_rows(&packed),
            _ if self.has(&self.sibling("qweight")) => self.of_awq_or_gptq(),
            _ if self.has(&self.suffixed("_blocks")) => self.of_openai(),
            _ => return Ok(None),
        }?;
        let tensor = Tensor::from_codes(&self.rows_of(self.inputs), self.checkpoint.float, whole);
        tensor.with_context(|| format!("cannot use {}", self.name)).map(Some)
    }

    /// Packed shapes alone do not tell 4 bits in groups of 64 from 8 bits in groups of 32, but with
    /// the true width they do, whatever the config says.
    fn of_mlx(&self) -> Result<Quantized> {
        let (name, scales) = (self.name, self.sibling("scales"));
        let [packed, factors] = [self.checkpoint.entry(name)?, self.checkpoint.entry(&scales)?];
        let (bits, group) = (self.bits_in(&packed.shape), self.group_in(&factors.shape));
        let number = float_of(factors.dtype).map(Number::Float);
        let found = match (factors.dtype, number, bits, group) {
            (Dtype::U8, _, 4, 32) => Some((Scheme::Mxfp4.with(Factors::Exponents), Number::E8m0)),
            (Dtype::U8, _, 4, 16) => Some((Scheme::Nvfp4.with(Factors::Fp8), Number::E4m3)),
            (Dtype::U8, _, 8, 32) => {
                Some((Scheme::Fp8 { group: Some(32) }.with(Factors::Exponents), Number::E8m0))
            }
            (_, Some(number @ Number::Float(float)), ..) => {
                Scheme::affine(bits, group).ok().map(|it| (it.in_model_of(float), number))
            }
            _ => None,
        };
        let Some((format, number)) = found.filter(|_| self.inputs.is_multiple_of(group)) else {
            bail!(
                "{name} has shape {:?} and scales of {:?}, which in no supported quantisation is \
                 the {:?} that config.json implies",
                packed.shape,
                factors.shape,
                self.rows_of(self.inputs)
            )
        };
        let codes = self.rows(name, Dtype::U32, bits)?;
        let mut tables = Tables::new(codes, self.groups(&scales, factors.dtype, number, group)?);
        if format.scheme.is_affine() {
            let biases = self.groups(&self.sibling("biases"), factors.dtype, number, group)?;
            tables.offsets = Offsets::Biases(biases);
        }
        let global = self.global_scales(&self.sibling("global_scale"))?;
        tables.global_scales = global.into_iter().map(|it| it / MLX_GLOBAL_SCALE).collect();
        Ok(whole(format, tables, None))
    }

    /// OpenAI's mxfp4 differs from MLX's only in names and shapes.
    fn of_openai(&self) -> Result<Quantized> {
        let blocks = [self.rows_of(self.inputs / 32), vec![16]].concat();
        let bytes = self.checkpoint.bytes(&self.suffixed("_blocks"), &blocks, Dtype::U8)?;
        let codes = Integers::new(bytes, [self.row_count(), self.inputs], Packing::Rows);
        let scales = self.groups(&self.suffixed("_scales"), Dtype::U8, Number::E8m0, 32)?;
        Ok(whole(Scheme::Mxfp4.with(Factors::Exponents), Tables::new(codes, scales), None))
    }

    /// Every spelling of the scale multiplies, even `weight_scale_inv`.
    fn of_fp8(&self) -> Result<Quantized> {
        let names =
            [self.suffixed("_scale_inv"), self.suffixed("_scale"), self.sibling("qscale_weight")];
        let name = names.iter().find(|name| self.has(name)).unwrap_or(&names[0]);
        let codes = self.rows(self.name, Dtype::F8_E4M3, 8)?;
        let Scales { grid, number, block } = self.scales(name)?;
        let factors = match number {
            Number::E8m0 => Factors::Exponents,
            _ => Factors::Scales(Float::F32),
        };
        let format = Scheme::fp8(block[1], self.inputs).with(factors);
        Ok(whole(format, Tables::new(codes, grid), None))
    }

    /// Model Optimizer's global scale multiplies, and that of compressed-tensors divides.
    fn of_fp4(&self, name: &str) -> Result<Quantized> {
        let (codes, scales) = (self.rows(name, Dtype::U8, 4)?, self.suffixed("_scale"));
        let stored = self.checkpoint.entry(&scales)?;
        if stored.dtype != Dtype::F8_E4M3 && self.group_in(&stored.shape) == 32 {
            let dtype = if stored.dtype == Dtype::F8_E8M0 { stored.dtype } else { Dtype::U8 };
            let tables = Tables::new(codes, self.groups(&scales, dtype, Number::E8m0, 32)?);
            return Ok(whole(Scheme::Mxfp4.with(Factors::Exponents), tables, None));
        }
        let mut tables =
            Tables::new(codes, self.groups(&scales, Dtype::F8_E4M3, Number::E4m3, 16)?);
        let divides = name != self.name;
        let global = self.suffixed(if divides { "_global_scale" } else { "_scale_2" });
        self.checkpoint.entry(&global)?;
        let global = self.global_scales(&global)?.into_iter();
        tables.global_scales = global.map(|it| if divides { it.recip() } else { it }).collect();
        Ok(whole(Scheme::Nvfp4.with(Factors::Fp8), tables, None))
    }

    /// The name of another tensor of the same module.
    pub fn sibling(&self, part: &str) -> String {
        format!("{}.{part}", self.name.strip_suffix(".weight").unwrap_or(self.name))
    }

    pub fn suffixed(&self, suffix: &str) -> String {
        format!("{}{suffix}", self.name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.tensors.contains_key(name)
    }

    pub fn row_count(&self) -> usize {
        self.stack.iter().product::<usize>() * self.outputs
    }

    /// The shape of a tensor with `columns` for each output.
    pub fn rows_of(&self, columns: usize) -> Vec<usize> {
        [self.stack, &[self.outputs, columns]].concat()
    }

    /// The bits of a code, if `shape` ends with the words of a row.
    pub fn bits_in(&self, shape: &[usize]) -> usize {
        shape.last().map_or(0, |words| words.saturating_mul(32) / self.inputs)
    }

    /// The size of a group, if `shape` ends with the groups of a row.
    fn group_in(&self, shape: &[usize]) -> usize {
        shape.last().and_then(|&groups| self.inputs.checked_div(groups)).unwrap_or(0)
    }

    /// Finds codes that are packed along their rows, in elements of `dtype`.
    pub fn rows(&self, name: &str, dtype: Dtype, bits: usize) -> Result<Integers> {
        let shape = self.rows_of((self.inputs * bits).div_ceil(dtype.bitsize()));
        let packing = if dtype == Dtype::I8 { Packing::Signed } else { Packing::Rows };
        let bytes = self.checkpoint.bytes(name, &shape, dtype)?;
        Ok(Integers::new(bytes, [self.row_count(), self.inputs], packing))
    }

    /// Finds a factor for each group of each row.
    fn groups(&self, name: &str, dtype: Dtype, number: Number, group: usize) -> Result<Grid> {
        let bytes = self.checkpoint.bytes(name, &self.rows_of(self.inputs / group), dtype)?;
        Ok(Grid::new(bytes, number, [self.outputs, self.inputs], [1, group]))
    }

    /// Finds a scale for each block that the config names, each row, each matrix, or all of them.
    pub fn scales(&self, name: &str) -> Result<Scales> {
        let stored = self.checkpoint.entry(name)?;
        let number = match (stored.dtype, float_of(stored.dtype)) {
            (_, Some(float)) => Number::Float(float),
            (Dtype::U8 | Dtype::F8_E8M0, _) => Number::E8m0,
            (other, _) => bail!("{name} is {other}, which is no type for these scales"),
        };
        let squeezed =
            |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&it| it != 1));
        let (matrix, hinted) = ([self.outputs, self.inputs], &self.checkpoint.hints.blocks);
        let fits = |[down, across]: &[usize; 2]| {
            let grid = [self.outputs.div_ceil(*down), self.inputs.div_ceil(*across)];
            squeezed(&[self.stack, &grid].concat()) == squeezed(&stored.shape)
        };
        let (matrix, block) = match hinted
            .iter()
            .copied()
            .chain([[1, self.inputs], matrix])
            .find(fits)
        {
            Some(block) => (matrix, block),
            None if squeezed(&stored.shape).is_empty() => {
                let all = [self.row_count(), self.inputs];
                (all, all)
            }
            None => bail!(
                "{name} has shape {:?}, but config.json implies a scale for the whole of {:?}, for \
                 each row or for each block of one of {hinted:?}",
                stored.shape,
                self.rows_of(self.inputs)
            ),
        };
        let bytes = self.checkpoint.bytes(name, &stored.shape, stored.dtype)?;
        Ok(Scales { grid: Grid::new(bytes, number, matrix, block), number, block })
    }

    /// Reads a scale for each matrix or for all of them, or none if there is no such tensor.
    fn global_scales(&self, name: &str) -> Result<Vec<f32>> {
        let Some(shape) = self.checkpoint.shape_of(name) else { return Ok(Vec::new()) };
        let counts: [usize; 2] = [1, self.stack.iter().product()];
        ensure!(
            counts.contains(&shape.iter().product()),
            "{name} has shape {shape:?}, not one scale a matrix"
        );
        let scales = self.checkpoint.plain(name, shape)?.to_f32()?;
        match scales.iter().find(|it| !it.is_normal()) {
            Some(bad) => bail!("{name} is {bad}, which is no scale"),
            None => Ok(scales),
        }
    }
}

pub fn whole(format: Format, tables: Tables, order: Option<Arc<[u32]>>) -> Quantized {
    Quantized { format, codes: Codes::Tables(Box::new(tables)), order }
}
