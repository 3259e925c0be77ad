//! Quantised weights as MLX's own operations take them.

use std::ffi::{CStr, c_int};
use std::num::NonZeroUsize;
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype, Stream, ops, random};
use mlx_sys::{self as sys, mlx_array, mlx_optional_dtype, mlx_optional_int};

use super::Matrix;
use super::cpu::{rows_of_parts, share};
use crate::device::is_cuda_library;
use crate::quantized::{Rows, exponent_of};
use crate::tensor::dims;
use crate::{Backend, Codes, Device, Float, Origin, Scheme, Tensor};

/// A thread reads about this many weights at a time.
const PIECE_WEIGHTS: usize = 1 << 20;

/// A GPU generates random matrices of more weights than this itself.
const INVENTS_ABOVE: usize = 1 << 22;

pub struct Packed {
    pub scheme: Scheme,
    /// `[outputs, words]` of u32.
    pub codes: Array,
    /// `[outputs, groups]`.
    pub scales: Array,
    pub biases: Option<Array>,
    /// Set on CUDA, where MLX's quantised matmuls take over a minute to compile and are then slower
    /// than dequantising.
    dequantizes: bool,
}

/// A [`Packed`] as a layer.
pub struct Linear {
    weight: Packed,
    bias: Option<Array>,
    activations: Dtype,
}

impl Packed {
    /// Loads all the parts' rows, and evaluates them.
    pub fn load(backend: &Backend, parts: &[Tensor], scheme: Scheme) -> Result<Self> {
        let (rows, inputs) = (parts.iter().map(|part| part.shape[0]).sum(), parts[0].shape[1]);
        let [bytes, groups] = [inputs * scheme.bits() / 8, inputs / scheme.group()];
        let [bytes, groups] = [dims([rows, bytes]), dims([rows, groups])];
        let on_gpu = backend.device() == Device::Gpu;
        let invents = on_gpu && rows * inputs > INVENTS_ABOVE;
        let [packed, scales, biases] = match random_source(&parts[0]).filter(|_| invents) {
            Some((seed, spread)) => invent(scheme, parts[0].float, seed, spread, [bytes, groups])?,
            None => {
                let Rows { packed, scales, biases } = read(parts, rows)?;
                let exponents = || scales.iter().copied().map(exponent_of).collect::<Vec<_>>();
                let (scales, biases) = match scheme {
                    Scheme::Mxfp4 => {
                        (Array::from_slice(&exponents(), &groups), Array::from_f32(0.0))
                    }
                    _ => (Array::from_slice(&scales, &groups), Array::from_slice(&biases, &groups)),
                };
                [Array::from_slice(&packed, &bytes), scales, biases]
            }
        };
        let (is_affine, float) = (scheme != Scheme::Mxfp4, backend.float().dtype());
        let packed = Self {
            scheme,
            codes: packed.view_dtype(Dtype::Uint32)?,
            scales: scales.as_dtype(if is_affine { float } else { Dtype::Uint8 })?,
            biases: is_affine.then(|| biases.as_dtype(float)).transpose()?,
            dequantizes: on_gpu && is_cuda_library(),
        };
        packed.map(|array| array.eval().map(|()| array.clone()))
    }

    pub fn map(&self, change: impl Fn(&Array) -> mlx_rs::error::Result<Array>) -> Result<Self> {
        Ok(Self {
            codes: change(&self.codes)?,
            scales: change(&self.scales)?,
            biases: self.biases.as_ref().map(&change).transpose()?,
            ..*self
        })
    }

    pub fn values(&self, dtype: Dtype) -> Result<Array> {
        let scales = match self.scheme {
            Scheme::Mxfp4 => self.scales.clone(),
            _ => self.scales.as_dtype(dtype)?,
        };
        let biases = self.biases.as_ref().map(|biases| biases.as_dtype(dtype)).transpose()?;
        let (w, s, b) = (self.codes.as_ptr(), scales.as_ptr(), or_none(biases.as_ref()));
        let (group, bits, mode) = self.arguments();
        let dtype = mlx_optional_dtype { value: dtype.into(), has_value: true };
        // SAFETY: the arrays and the mode outlive the call, and an optional array may be null.
        call(|result, stream| unsafe {
            sys::mlx_dequantize(
                result,
                w,
                s,
                b,
                group,
                bits,
                mode.as_ptr(),
                or_none(None),
                dtype,
                stream,
            )
        })
    }

    /// `x · Wᵀ`.
    pub fn multiply(&self, x: &Array) -> Result<Array> {
        if self.dequantizes {
            return Ok(x.matmul(self.values(x.dtype())?.transpose()?)?);
        }
        let (w, s, b) = (self.codes.as_ptr(), self.scales.as_ptr(), or_none(self.biases.as_ref()));
        let (group, bits, mode) = self.arguments();
        // SAFETY: the arrays and the mode outlive the call, and an optional array may be null.
        call(|result, stream| unsafe {
            sys::mlx_quantized_matmul(
                result,
                x.as_ptr(),
                w,
                s,
                b,
                true,
                group,
                bits,
                mode.as_ptr(),
                stream,
            )
        })
    }

    /// Computes `x[i] · W[ids[i]]ᵀ` for a stack of matrices.
    pub fn multiply_each(&self, x: &Array, ids: &Array, sorted: bool) -> Result<Array> {
        if self.dequantizes {
            return Ok(ops::gather_mm(
                x,
                self.values(x.dtype())?.swap_axes(1, 2)?,
                None,
                ids,
                false,
            )?);
        }
        let (w, s, b) = (self.codes.as_ptr(), self.scales.as_ptr(), or_none(self.biases.as_ref()));
        let ((group, bits, mode), x, ids) = (self.arguments(), x.as_ptr(), ids.as_ptr());
        // SAFETY: the arrays and the mode outlive the call, and an optional array may be null.
        call(|result, stream| unsafe {
            let (all, mode) = (or_none(None), mode.as_ptr());
            sys::mlx_gather_qmm(
                result, x, w, s, b, all, ids, true, group, bits, mode, sorted, stream,
            )
        })
    }

    fn arguments(&self) -> (mlx_optional_int, mlx_optional_int, &'static CStr) {
        let given = |value: usize| mlx_optional_int { value: value as c_int, has_value: true };
        let mode = if self.scheme == Scheme::Mxfp4 { c"mxfp4" } else { c"affine" };
        (given(self.scheme.group()), given(self.scheme.bits()), mode)
    }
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

/// Reads the parts on all cores, since quantising a large model takes one core minutes.
fn read(parts: &[Tensor], rows: usize) -> Result<Rows> {
    let step = PIECE_WEIGHTS.div_ceil(parts[0].shape[1]);
    let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let threads = cores.min(rows.div_ceil(step));
    let read_share = |thread| {
        let (own, mut read) = (share(0..rows, threads, thread), Rows::default());
        for start in own.clone().step_by(step) {
            for (part, wanted) in rows_of_parts(parts, start..own.end.min(start + step)) {
                part.read_codes(wanted, &mut read)?;
            }
        }
        anyhow::Ok(read)
    };
    std::thread::scope(|scope| {
        let readers = Vec::from_iter((0..threads).map(|it| scope.spawn(move || read_share(it))));
        let mut all = Rows::default();
        for reader in readers {
            let Rows { packed, scales, biases } =
                reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            all.packed.extend(packed);
            all.scales.extend(scales);
            all.biases.extend(biases);
        }
        Ok(all)
    })
}

fn random_source(tensor: &Tensor) -> Option<(u64, f32)> {
    let Origin::Quantized { whole, first } = &tensor.origin else { return None };
    let Codes::Random { seed, spread } = whole.codes else { return None };
    Some((seed ^ ((*first as u64) << 32), spread))
}

/// Generates random codes, scales and biases on the device. The host would be slow to
/// make and send them.
fn invent(
    scheme: Scheme,
    float: Float,
    seed: u64,
    spread: f32,
    [bytes, groups]: [[i32; 2]; 2],
) -> Result<[Array; 3]> {
    let (key, other_key) = (random::key(seed)?, random::key(!seed)?);
    let packed = random::randint::<_, u8>(0, 256, &bytes, &key)?;
    let [scale, bias] = scheme.factors_to_span(spread);
    if scheme == Scheme::Mxfp4 {
        let top = i32::from(exponent_of(scale));
        let exponents = random::randint::<_, u8>(top - 1, top + 1, &groups, &other_key)?;
        return Ok([packed, exponents, Array::from_f32(0.0)]);
    }
    let sizes = random::uniform::<_, f32>(0.5, 1.0, &groups, &other_key)?;
    let times = |factor| sizes.multiply(Array::from_f32(factor))?.as_dtype(float.dtype());
    Ok([packed, times(scale)?, times(bias)?])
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
