//! Quantised weights as MLX's own operations take them.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use mlx_rs::{Array, Dtype, Stream, ops};
use mlx_sys::{self as sys, mlx_array, mlx_optional_dtype, mlx_optional_int};

use super::Matrix;
use super::reading::{Reading, upload_codes};
use crate::device::is_cuda_library;
use crate::quantized::Rows;
use crate::quantized::numbers::{exponent_of, from_fp8, to_fp8};
use crate::tensor::dims;
use crate::{Backend, Device, Factors, Float, Format, Scheme, Tensor};

pub struct Packed {
    scheme: Scheme,
    form: Form,
    /// `[outputs, words]` of u32, or for [`Form::Table`] `[outputs, bytes]`.
    codes: Array,
    /// `[outputs, groups]`.
    scales: Array,
    biases: Option<Array>,
    /// `[outputs, 1]`: what multiplies nvfp4's scales.
    units: Option<Array>,
    /// Set on CUDA, where MLX's quantised matmuls take over a minute to compile and are then slower
    /// than dequantising.
    dequantizes: bool,
}

#[derive(Clone)]
enum Form {
    /// One of MLX's modes.
    Native(&'static CStr),
    /// Affine groups of 16, which MLX lacks. They take two passes in groups of 32, each with one of
    /// these masks of the inputs.
    Halves([Array; 2]),
    /// Codes that MLX does not know. They are expanded by this table of each byte's values.
    Table(Array),
}

/// A [`Packed`] as a layer.
pub struct Linear {
    weight: Packed,
    bias: Option<Array>,
    activations: Dtype,
}

/// The type in which the scales and biases are kept, or `None` for bytes.
fn float_of_factors(backend: &Backend, Format { scheme, factors }: Format) -> Option<Float> {
    match (scheme, factors) {
        (Scheme::Mxfp4 | Scheme::Nvfp4, _) => None,
        (Scheme::Fp8 { group: Some(32) }, Factors::Exponents) => None,
        (Scheme::Fp8 { .. }, _) => Some(Float::F32),
        (_, Factors::Pairs(float) | Factors::Scales(float)) if float == backend.float() => {
            Some(float)
        }
        _ if backend.device() == Device::Cpu => Some(Float::F32),
        _ => Some(backend.float()),
    }
}

impl Packed {
    pub fn row_bytes(backend: &Backend, format: Format, width: usize) -> usize {
        let Some(float) = float_of_factors(backend, format) else { return format.row_bytes(width) };
        let factors = if format.scheme.is_affine() { Factors::Pairs } else { Factors::Scales };
        format.scheme.with(factors(float)).row_bytes(width)
    }

    /// Loads all the parts' rows, which have one format, and evaluates them.
    pub fn load(backend: &Backend, parts: &[Tensor]) -> Result<Self> {
        let format = parts[0].format().context("this matrix is not quantised")?;
        let (scheme, float) = (format.scheme, float_of_factors(backend, format));
        let ((read, reading), inputs) = (Reading::of(backend, parts)?, parts[0].shape[1]);
        let groups = dims([reading.count, inputs / scheme.group(inputs)]);
        let on_gpu = backend.device() == Device::Gpu;
        let (codes, scales, biases, units) = upload(read, scheme, float.is_none(), groups)?;
        let (codes, scales) = (reading.codes(codes)?, reading.factors(scales)?);
        let [biases, units] =
            [biases, units].map(|it| it.map(|it| reading.factors(it)).transpose());
        let (biases, units) = (biases?, units?);
        let (form, dtype) = (Form::of(backend, scheme, float, inputs)?, float.map(Float::dtype));
        let packed = Self {
            scheme,
            codes: if let Form::Table(_) = form {
                codes
            } else {
                codes.view_dtype(Dtype::Uint32)?
            },
            form,
            scales: scales.as_dtype(dtype.unwrap_or(Dtype::Uint8))?,
            biases: biases.zip(dtype).map(|(biases, dtype)| biases.as_dtype(dtype)).transpose()?,
            units,
            dequantizes: on_gpu && is_cuda_library(),
        };
        packed.map(|array| array.eval().map(|()| array.clone()))
    }

    /// Changes each array that has a row for each output.
    pub fn map(&self, change: impl Fn(&Array) -> mlx_rs::error::Result<Array>) -> Result<Self> {
        Ok(Self {
            form: self.form.clone(),
            codes: change(&self.codes)?,
            scales: change(&self.scales)?,
            biases: self.biases.as_ref().map(&change).transpose()?,
            units: self.units.as_ref().map(&change).transpose()?,
            ..*self
        })
    }

    pub fn values(&self, dtype: Dtype) -> Result<Array> {
        let values = match &self.form {
            Form::Native(mode) => self.dequantize(mode, dtype)?,
            Form::Halves(masks) => {
                self.by_halves(masks, |half, mask| Ok(half.values(dtype)?.multiply(mask)?))?
            }
            Form::Table(table) => {
                let (outer, groups) = (self.scales.shape(), self.scales.ndim() - 1);
                let levels = table.take_axis(&self.codes, 0)?.reshape(&[outer, &[-1]].concat())?;
                let values = levels.multiply(self.scales.expand_dims(-1)?)?;
                values.reshape(&[&outer[..groups], &[-1]].concat())?
            }
        };
        Ok(self.units.iter().try_fold(values, |it, units| it.multiply(units))?.as_dtype(dtype)?)
    }

    /// `x · Wᵀ`.
    pub fn multiply(&self, x: &Array) -> Result<Array> {
        match &self.form {
            Form::Native(mode) if !self.dequantizes => {
                let units = self.units.as_ref().map(|units| units.transpose()).transpose()?;
                self.natively(x, units, |x, [w, s, b], (group, bits), result, stream| {
                    // SAFETY: the arrays and the mode outlive the call, and biases may be null.
                    unsafe {
                        sys::mlx_quantized_matmul(
                            result,
                            x,
                            w,
                            s,
                            b,
                            true,
                            group,
                            bits,
                            mode.as_ptr(),
                            stream,
                        )
                    }
                })
            }
            Form::Halves(masks) => {
                self.by_halves(masks, |it, mask| it.multiply(&x.multiply(mask)?))
            }
            _ => Ok(x.matmul(self.values(x.dtype())?.transpose()?)?),
        }
    }

    /// Computes `x[i] · W[ids[i]]ᵀ` for a stack of matrices.
    pub fn multiply_each(&self, x: &Array, ids: &Array, sorted: bool) -> Result<Array> {
        match &self.form {
            Form::Native(mode) if !self.dequantizes => {
                let units = self.units.as_ref().map(|it| it.take_axis(ids, 0)?.swap_axes(1, 2));
                self.natively(
                    x,
                    units.transpose()?,
                    |x, [w, s, b], (group, bits), result, stream| {
                        let (all, ids, mode) = (or_none(None), ids.as_ptr(), mode.as_ptr());
                        // SAFETY: the arrays and the mode outlive the call, and optional ones may be null.
                        unsafe {
                            sys::mlx_gather_qmm(
                                result, x, w, s, b, all, ids, true, group, bits, mode, sorted,
                                stream,
                            )
                        }
                    },
                )
            }
            Form::Halves(masks) => self
                .by_halves(masks, |half, mask| half.multiply_each(&x.multiply(mask)?, ids, sorted)),
            // Few tokens use few of the matrices, so only those are expanded.
            _ if ids.dim(0) < self.codes.dim(0) => {
                let used = self.map(|array| array.take_axis(ids, 0))?;
                Ok(x.matmul(used.values(x.dtype())?.swap_axes(1, 2)?)?)
            }
            _ => Ok(ops::gather_mm(x, self.values(x.dtype())?.swap_axes(1, 2)?, None, ids, false)?),
        }
    }

    /// Runs one of MLX's quantised matmuls, and multiplies its outputs by `units`.
    fn natively(
        &self,
        x: &Array,
        units: Option<Array>,
        operation: impl FnOnce(
            mlx_array,
            [mlx_array; 3],
            Sizes,
            *mut mlx_array,
            sys::mlx_stream,
        ) -> c_int,
    ) -> Result<Array> {
        // Until the units are applied, the sums are too large for f16.
        let widens = units.is_some() && x.dtype() == Dtype::Float16;
        let input = if widens { x.as_dtype(Dtype::Float32)? } else { x.clone() };
        let arrays = [self.codes.as_ptr(), self.scales.as_ptr(), or_none(self.biases.as_ref())];
        let y =
            call(|result, stream| operation(input.as_ptr(), arrays, self.sizes(), result, stream))?;
        Ok(units.iter().try_fold(y, |y, units| y.multiply(units))?.as_dtype(x.dtype())?)
    }

    fn dequantize(&self, mode: &CStr, dtype: Dtype) -> Result<Array> {
        let scales =
            if self.biases.is_some() { self.scales.as_dtype(dtype)? } else { self.scales.clone() };
        let biases = self.biases.as_ref().map(|biases| biases.as_dtype(dtype)).transpose()?;
        let (w, s, b) = (self.codes.as_ptr(), scales.as_ptr(), or_none(biases.as_ref()));
        let ((group, bits), mode) = (self.sizes(), mode.as_ptr());
        let dtype = mlx_optional_dtype { value: dtype.into(), has_value: true };
        // SAFETY: the arrays and the mode outlive the call, and an optional array may be null.
        call(|result, stream| unsafe {
            sys::mlx_dequantize(result, w, s, b, group, bits, mode, or_none(None), dtype, stream)
        })
    }

    /// Adds up `term` of the matrices that have the factors of the even groups, and of the odd.
    fn by_halves(
        &self,
        masks: &[Array; 2],
        term: impl Fn(&Self, &Array) -> Result<Array>,
    ) -> Result<Array> {
        let half = |index: usize| {
            let pick = |factors: &Array| {
                let outer = &factors.shape()[..factors.ndim() - 1];
                factors
                    .reshape(&[outer, &[-1, 2]].concat())?
                    .take_axis(Array::from_int(index as i32), -1)
            };
            let half = Self {
                scheme: Scheme::affine(self.scheme.bits(), 32)?,
                form: Form::Native(c"affine"),
                codes: self.codes.clone(),
                scales: pick(&self.scales)?,
                biases: self.biases.as_ref().map(pick).transpose()?,
                units: None,
                ..*self
            };
            term(&half, &masks[index])
        };
        Ok(half(0)?.add(half(1)?)?)
    }

    fn sizes(&self) -> Sizes {
        let given = |value: usize| mlx_optional_int { value: value as c_int, has_value: true };
        // No mode has a scale for each row, so the width does not matter.
        (given(self.scheme.group(0)), given(self.scheme.bits()))
    }
}

/// The group and the bits.
type Sizes = (mlx_optional_int, mlx_optional_int);

impl Form {
    fn of(backend: &Backend, scheme: Scheme, float: Option<Float>, inputs: usize) -> Result<Self> {
        let vector = |values: Vec<f32>| backend.vector(&values, backend.activations());
        Ok(match (scheme, scheme.levels()) {
            (Scheme::Affine { group: 16, .. }, _) => {
                let mask =
                    |half| vector((0..inputs).map(|it| f32::from(it / 16 % 2 == half)).collect());
                Self::Halves([mask(0)?, mask(1)?])
            }
            (Scheme::Affine { .. }, _) => Self::Native(c"affine"),
            (Scheme::Mxfp4, _) => Self::Native(c"mxfp4"),
            (Scheme::Nvfp4, _) => Self::Native(c"nvfp4"),
            _ if float.is_none() => Self::Native(c"mxfp8"),
            (_, Some(levels)) => {
                let pairs = (0..256).flat_map(|byte| [levels[byte % 16], levels[byte / 16]]);
                Self::Table(vector(pairs.collect())?.reshape(&[256, 2])?)
            }
            (_, None) => Self::Table(vector((0..=u8::MAX).map(from_fp8).collect())?),
        })
    }
}

/// Codes as bytes, scales, biases and units.
type Arrays = (Array, Array, Option<Array>, Option<Array>);

fn upload(rows: Rows, scheme: Scheme, in_bytes: bool, groups: [i32; 2]) -> Result<Arrays> {
    let Rows { packed, scales, biases, units } = rows;
    let units = (scheme == Scheme::Nvfp4).then(|| Vec::from_iter(units.iter().map(|it| it[0])));
    let scales = match &units {
        Some(units) => {
            let rows = scales.chunks(groups[1] as usize).zip(units);
            let codes = rows.flat_map(|(row, unit)| row.iter().map(move |it| to_fp8(it / unit)));
            Array::from_slice(&Vec::from_iter(codes), &groups)
        }
        None if in_bytes => {
            Array::from_slice(&Vec::from_iter(scales.into_iter().map(exponent_of)), &groups)
        }
        None => Array::from_slice(&scales, &groups),
    };
    let biases = scheme.is_affine().then(|| Array::from_slice(&biases, &groups));
    let units = units.map(|units| Array::from_slice(&units, &[groups[0], 1]));
    Ok((upload_codes(&packed, groups[0] as usize)?, scales, biases, units))
}

/// Calls MLX's C API directly, because mlx-rs offers these operations only for the affine mode.
fn call(operation: impl FnOnce(*mut mlx_array, sys::mlx_stream) -> c_int) -> Result<Array> {
    let mut result = or_none(None);
    let status = operation(&mut result, Stream::thread_local_or_default().as_ptr());
    ensure!(status == 0, "MLX refused a quantised operation");
    // SAFETY: on success it is a new handle that we own.
    Ok(unsafe { Array::from_ptr(result) })
}

fn or_none(array: Option<&Array>) -> mlx_array {
    array.map_or(mlx_array { ctx: null_mut() }, Array::as_ptr)
}

impl Linear {
    pub fn new(backend: &Backend, weight: Packed, bias: Option<Vec<f32>>) -> Result<Self> {
        let activations = backend.activations();
        let bias = bias.map(|bias| backend.vector(&bias, activations)).transpose()?;
        Ok(Self { weight, bias, activations })
    }
}

impl Matrix for Linear {
    fn apply(&self, x: &Array) -> Result<Array> {
        Ok(self.bias.iter().try_fold(self.weight.multiply(x)?, |y, bias| y.add(bias))?)
    }

    fn rows(&self, ids: &Array) -> Result<Array> {
        self.weight.map(|array| array.take_axis(ids, 0))?.values(self.activations)
    }
}
