use anyhow::Result;
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, Dtype, fast, ops};

use super::{GatedNorm, GatedNormSpec};
use crate::Backend;
use crate::fused::Fused;

pub struct GroupNorm {
    spec: GatedNormSpec,
    weight: Array,
    ones: Array,
    /// The steps around the norm, either of which applies the gates.
    before: Fused<2>,
    after: Fused<3>,
}

impl GroupNorm {
    pub fn new(backend: &Backend, spec: GatedNormSpec) -> Result<Self> {
        let gates_first = spec.gates_first;
        let after = backend.fused(move |[normed, weight, gates]| {
            let y = normed.multiply(weight)?;
            Ok(if gates_first { y } else { gated(&y, gates)? }.as_dtype(gates.dtype())?)
        });
        Ok(Self {
            weight: backend.vector(&spec.weight, Dtype::Float32)?,
            ones: backend.unit_weight(spec.group)?,
            before: backend.fused(|[x, gates]| gated(x, gates)),
            after,
            spec,
        })
    }
}

impl GatedNorm for GroupNorm {
    fn apply(&self, x: &Array, projected: &Array) -> Result<Array> {
        let first = self.spec.first_gate_column as i32;
        let gates = projected.try_index((.., first..first + x.dim(1)))?;
        let x = if self.spec.gates_first { self.before.apply([x, &gates])? } else { x.clone() };
        let groups = x.reshape(&[-1, self.spec.group as i32])?;
        let normed = fast::rms_norm(groups, Some(&self.ones), self.spec.eps)?;
        self.after.apply([&normed.reshape(x.shape())?, &self.weight, &gates])
    }
}

/// `x * silu(gates)`, in f32.
fn gated(x: &Array, gates: &Array) -> Result<Array> {
    let gates = gates.as_dtype(Dtype::Float32)?;
    Ok(ops::sigmoid(&gates)?.multiply(gates)?.multiply(x)?)
}
