use anyhow::Result;
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, Dtype, fast, ops};

use super::{GatedNorm, GatedNormSpec};
use crate::Backend;

pub struct Grouped {
    spec: GatedNormSpec,
    weight: Array,
}

impl Grouped {
    pub fn new(backend: &Backend, spec: GatedNormSpec) -> Result<Self> {
        Ok(Self { weight: backend.vector(&spec.weight, Dtype::Float32)?, spec })
    }
}

impl GatedNorm for Grouped {
    fn apply(&self, x: &Array, projected: &Array) -> Result<Array> {
        let first = self.spec.first_gate_column as i32;
        let gate = projected.try_index((.., first..first + x.dim(1)))?.as_dtype(Dtype::Float32)?;
        let gate = ops::sigmoid(&gate)?.multiply(gate)?;
        let norm = |values: Array| {
            let groups = values.reshape(&[-1, self.spec.group as i32])?;
            fast::rms_norm(groups, None, self.spec.eps)?.reshape(x.shape())?.multiply(&self.weight)
        };
        let wide = x.as_dtype(Dtype::Float32)?;
        let y = if self.spec.gates_first {
            norm(wide.multiply(gate)?)?
        } else {
            norm(wide)?.multiply(gate)?
        };
        Ok(y.as_dtype(x.dtype())?)
    }
}
