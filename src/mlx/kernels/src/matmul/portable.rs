use anyhow::Result;
use mlx_rs::{Array, Dtype, ops, random};

use super::Matrix;
use crate::cpu::with_stored;
use crate::tensor::dims;
use crate::{Backend, Device, Gather, Origin, Tensor};

pub struct Dense {
    weight: Array,
    transposed: Array,
    bias: Option<Array>,
    gather: Gather,
    activations: Dtype,
}

impl Dense {
    pub fn load(backend: &Backend, parts: &[Tensor], bias: Option<Vec<f32>>) -> Result<Self> {
        let weight = stack(backend, parts)?;
        let transposed = weight.transpose()?;
        transposed.eval()?;
        let bias = bias.map(|bias| backend.vector(&bias, backend.activations())).transpose()?;
        Ok(Self {
            weight,
            transposed,
            bias,
            gather: backend.gather()?,
            activations: backend.activations(),
        })
    }
}

/// One evaluated matrix of all the parts' rows.
pub fn stack(backend: &Backend, parts: &[Tensor]) -> Result<Array> {
    let mut pieces = Vec::new();
    for part in parts {
        // Joining halves copies even a lone part out of host memory into the device's own.
        let (middle, rows) = (part.shape[0] / 2, part.shape[0]);
        for rows in [0..middle, middle..rows].into_iter().filter(|rows| !rows.is_empty()) {
            pieces.push(read(backend, part, rows)?.as_dtype(backend.float().dtype())?);
        }
    }
    let stacked = ops::concatenate(&pieces, 0)?;
    stacked.eval()?;
    drop(pieces);
    backend.release_cache()?;
    Ok(stacked)
}

fn read(backend: &Backend, tensor: &Tensor, rows: std::ops::Range<usize>) -> Result<Array> {
    let inputs = tensor.shape[1];
    let shape = dims([rows.len(), inputs]);
    match tensor.origin {
        // The host would take minutes over a large model.
        Origin::Random { seed, mean, spread } if backend.device() == Device::Gpu => {
            let key = random::key(seed ^ ((rows.start as u64) << 32))?;
            let values = random::uniform::<_, f32>(mean - spread, mean + spread, &shape, &key)?;
            Ok(values.as_dtype(tensor.float.dtype())?)
        }
        _ => with_stored!(tensor.float, |W| {
            Ok(Array::from_slice(
                &tensor.read::<W>(rows.start * inputs..rows.end * inputs)?,
                &shape,
            ))
        }),
    }
}

impl Matrix for Dense {
    fn apply(&self, x: &Array) -> Result<Array> {
        Ok(match &self.bias {
            Some(bias) => ops::addmm(bias, x, &self.transposed, None, None)?,
            None => x.matmul(&self.transposed)?,
        })
    }

    fn rows(&self, ids: &Array) -> Result<Array> {
        Ok(self.gather.rows(&self.weight, ids)?.as_dtype(self.activations)?)
    }
}
