//! Converts vectors of one size to and from the slab's format. Every method works on the last axis.

use anyhow::Result;
use mlx_rs::{Array, Dtype, ops};

use crate::Backend;
use crate::attention::format::{Codes, hadamard_size};
use crate::tensor::dims;

pub enum Codec {
    Float(Dtype),
    /// A vector's codes and then its scale, as bytes. With four bits, its halves share the bytes.
    Quantized {
        codes: Codes,
        hadamard: Array,
    },
}

impl Codec {
    pub fn new(backend: &Backend, dim: usize) -> Result<Self> {
        let Some(codes) = backend.kv().format.codes() else {
            return Ok(Self::Float(backend.float().dtype()));
        };
        let size = hadamard_size(dim);
        let entry = |at: usize| {
            let is_negative = ((at / size) & (at % size)).count_ones() % 2 == 1;
            (if is_negative { -1.0 } else { 1.0 }) / (size as f32).sqrt()
        };
        let entries =
            backend.vector(&Vec::from_iter((0..size * size).map(entry)), Dtype::Float32)?;
        Ok(Self::Quantized { codes, hadamard: entries.reshape(&dims([size, size]))? })
    }

    pub fn dtype(&self) -> Dtype {
        if let Self::Float(dtype) = self { *dtype } else { Dtype::Uint8 }
    }

    /// How many elements of [`Self::dtype`] a vector becomes.
    pub fn width(&self, dim: usize) -> usize {
        if let Self::Quantized { codes, .. } = self { codes.bytes(dim) } else { dim }
    }

    /// Applies a quantised format's Hadamard transform, which is its own inverse.
    pub fn hadamard(&self, vectors: &Array) -> Result<Array> {
        let Self::Quantized { hadamard, .. } = self else { return Ok(vectors.clone()) };
        let turned = vectors.reshape(&[-1, hadamard.dim(0)])?.matmul(hadamard)?;
        Ok(turned.reshape(vectors.shape())?.as_dtype(vectors.dtype())?)
    }

    pub fn encode(&self, vectors: &Array) -> Result<Array> {
        let Self::Quantized { codes, .. } = self else {
            return Ok(vectors.as_dtype(self.dtype())?);
        };
        let (turned, half) =
            (self.hadamard(&vectors.as_dtype(Dtype::Float32)?)?, Array::from_f32(codes.half()));
        let scales = turned.abs()?.max_axis(-1, true)?.divide(&half)?.as_dtype(Dtype::Bfloat16)?;
        // A vector of zeros has a scale of zero, and a GPU would keep the quotient as FP8's NaN.
        let steps = turned.divide(ops::maximum(&scales, Array::from_f32(f32::MIN_POSITIVE))?)?;
        let mut bytes = if codes.is_fp8 {
            steps.to_fp8()?
        } else {
            ops::clip(&steps.add(&half)?.floor()?, (0.0, 2.0 * codes.half() - 1.0))?
        };
        if codes.bits == 4 {
            let halves = bytes.split_equal(2, -1)?;
            bytes = halves[1].multiply(Array::from_f32(16.0))?.add(&halves[0])?;
        }
        Ok(ops::concatenate(
            &[bytes.as_dtype(Dtype::Uint8)?, scales.view_dtype(Dtype::Uint8)?],
            -1,
        )?)
    }

    /// Dequantises vectors, but does not undo their Hadamard transform.
    pub fn decode(&self, kept: &Array, dtype: Dtype) -> Result<Array> {
        let Self::Quantized { codes, .. } = self else { return Ok(kept.as_dtype(dtype)?) };
        let parts = kept.split_at_indices(&[kept.dim(-1) - 2], -1)?;
        let scales = parts[1].contiguous()?.view_dtype(Dtype::Bfloat16)?;
        if codes.is_fp8 {
            return Ok(parts[0].from_fp8(Dtype::Float32)?.multiply(scales)?.as_dtype(dtype)?);
        }
        let mut steps = parts[0].as_dtype(Dtype::Float32)?;
        if codes.bits == 4 {
            let sixteen = Array::from_f32(16.0);
            let high = steps.divide(&sixteen)?.floor()?;
            steps = ops::concatenate(&[steps.subtract(high.multiply(&sixteen)?)?, high], -1)?;
        }
        Ok(steps.subtract(Array::from_f32(codes.middle()))?.multiply(scales)?.as_dtype(dtype)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::mlx_alone;
    use crate::{BackendConfig, Device, Float, KvFormat, KvSettings};

    #[test]
    fn a_vector_of_zeros_has_fp8_codes_of_zero() {
        let _alone = mlx_alone();
        let config =
            BackendConfig { device: Device::Cpu, tuned: false, threads: 1, float: Float::F32 };
        let kv = KvSettings { format: KvFormat::Fp8, bound: None };
        let codec = Codec::new(&Backend::open(config).unwrap().with_kv(kv), 8).unwrap();
        let kept = codec.encode(&ops::zeros::<f32>(&[1, 8]).unwrap()).unwrap();
        // The top bit is the sign.
        assert_eq!(Vec::from_iter(kept.as_slice::<u8>().iter().map(|it| it & 0x7f)), [0; 10]);
    }
}
