use anyhow::Result;
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, Dtype, fast, ops};

use super::{GatedNorm, GatedNormSpec};
use crate::Backend;
use crate::fused::Fused;

pub struct Grouped {
    spec: GatedNormSpec,
    weight: Array,
    /// `x * silu(gate)`, in f32.
    gated: Fused<2>,
}

impl Grouped {
    pub fn new(backend: &Backend, spec: GatedNormSpec) -> Result<Self> {
        let gated = backend.fused(|[x, gate]| {
            let gate = gate.as_dtype(Dtype::Float32)?;
            Ok(ops::sigmoid(&gate)?.multiply(gate)?.multiply(x)?)
        });
        Ok(Self { weight: backend.vector(&spec.weight, Dtype::Float32)?, gated, spec })
    }
}

impl GatedNorm for Grouped {
    fn apply(&self, x: &Array, projected: &Array) -> Result<Array> {
        let first = self.spec.first_gate_column as i32;
        let gate = projected.try_index((.., first..first + x.dim(1)))?;
        let norm = |values: Array| {
            let groups = values.reshape(&[-1, self.spec.group as i32])?;
            fast::rms_norm(groups, None, self.spec.eps)?.reshape(x.shape())?.multiply(&self.weight)
        };
        let y = if self.spec.gates_first {
            norm(self.gated.apply([x, &gate])?)?
        } else {
            self.gated.apply([&norm(x.as_dtype(Dtype::Float32)?)?, &gate])?
        };
        Ok(y.as_dtype(x.dtype())?)
    }
}
