//! Turns a step's projections into queries, and into keys and values as the slab keeps them.

use anyhow::Result;
use mlx_rs::{Array, Dtype, fast, ops};

use super::codec::Codec;
use crate::fused::Fused;
use crate::tensor::dims;
use crate::{AttentionSpec, Backend};

pub struct Heads {
    spec: AttentionSpec,
    pub keys: Codec,
    pub values: Codec,
    /// The weights of the norms of queries, keys and values.
    norms: [Option<Array>; 3],
    /// Takes each pair's two elements, its cosine and sine, and `is_second`.
    rotation: Fused<5>,
    /// `[2, frequencies]`: which element of its pair each result is.
    is_second: Array,
}

impl Heads {
    pub fn new(backend: &Backend, spec: &AttentionSpec) -> Result<Self> {
        let norm = |weight: Option<&Vec<f32>>| weight.map(|it| backend.norm_weight(it)).transpose();
        let norms = spec.head_norms.as_ref();
        let rotation = backend.fused(|[x, y, cos, sin, is_second]| {
            let first = x.multiply(cos)?.subtract(y.multiply(sin)?)?;
            let second = y.multiply(cos)?.add(x.multiply(sin)?)?;
            Ok(ops::select(is_second, second, first)?.as_dtype(x.dtype())?)
        });
        let is_second = [0.0, 1.0].map(|it| vec![it; spec.frequencies.max(1)]).concat();
        Ok(Self {
            spec: spec.clone(),
            keys: Codec::new(backend, spec.head_dim)?,
            values: Codec::new(backend, spec.value_dim())?,
            norms: [
                norm(norms.map(|norms| &norms.query))?,
                norm(norms.map(|norms| &norms.key))?,
                norm(norms.and_then(|norms| norms.value.as_ref()))?,
            ],
            rotation,
            is_second: backend.vector(&is_second, Dtype::Bool)?.reshape(&[2, -1])?,
        })
    }

    /// The queries, and each part of the slab's heads. All are `[tokens, heads, width]`.
    pub fn prepare(&self, qkv: &Array, rotations: &Array) -> Result<(Array, Vec<Array>)> {
        let (spec, [_, _, values, tails, _]) = (&self.spec, self.spec.columns());
        let columns = qkv.split_at_indices(&dims([values, tails]), 1)?;
        let heads =
            |index: usize, dim: usize| columns[index].reshape(&[qkv.dim(0), -1, dim as i32]);
        let queries_and_keys = |both: &Array| both.split_at_indices(&dims([spec.heads]), 1);

        // Queries and keys lie side by side, so one kernel rotates both.
        let mut both = heads(0, spec.head_dim)?;
        if spec.head_norms.is_some() {
            let parts = queries_and_keys(&both)?;
            let parts = parts.iter().enumerate().filter(|(_, part)| part.size() > 0);
            let normed = parts.map(|(index, part)| self.normalize(index, part));
            both = ops::concatenate(&normed.collect::<Result<Vec<_>>>()?, 1)?;
        }
        let rotated = queries_and_keys(&self.rotate(&both, rotations)?)?;

        let mut queries = self.keys.hadamard(&rotated[0])?;
        if spec.shares_kv {
            return Ok((queries, vec![]));
        }
        let values = self.normalize(2, &heads(1, spec.value_dim())?)?;
        let mut parts = vec![self.keys.encode(&rotated[1])?, self.values.encode(&values)?];
        if let Some(latent) = spec.latent {
            queries = ops::concatenate(&[queries, self.values.hadamard(&heads(2, latent)?)?], 2)?;
            parts = vec![ops::concatenate(&parts, 2)?];
        }
        Ok((queries, parts))
    }

    fn normalize(&self, index: usize, heads: &Array) -> Result<Array> {
        let (Some(weight), Some(norms)) = (&self.norms[index], &self.spec.head_norms) else {
            return Ok(heads.clone());
        };
        Ok(fast::rms_norm(heads, Some(weight), norms.eps)?.as_dtype(heads.dtype())?)
    }

    /// Applies RoPE, pairing element `i` of each head with element `i + frequencies`.
    fn rotate(&self, heads: &Array, rotations: &Array) -> Result<Array> {
        let [tokens, count, frequencies] =
            [heads.dim(0), heads.dim(1), self.spec.frequencies as i32];
        if frequencies == 0 {
            return Ok(heads.clone());
        }
        let mut parts = vec![heads.clone()];
        if 2 * frequencies < heads.dim(2) {
            parts = heads.split_at_indices(&[2 * frequencies], 2)?;
        }
        let pairs = parts[0].reshape(&[tokens, count, 2, frequencies])?.split_equal(2, 2)?;
        let turn = rotations.expand_dims(1)?.split_equal(2, 2)?;
        let inputs = [&pairs[0], &pairs[1], &turn[0], &turn[1], &self.is_second];
        parts[0] = self.rotation.apply(inputs)?.reshape(&[tokens, count, -1])?;
        Ok(ops::concatenate(&parts, 2)?)
    }
}
