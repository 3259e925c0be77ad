use anyhow::Result;
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, Dtype, ops};

use super::{Expert, Experts, Routing};
use crate::matmul::stack;
use crate::{Backend, Gate, Tensor};

/// From this many pairs of a token and an expert on, sorting them by expert pays.
const SORT_FROM: usize = 64;

/// On CUDA, MLX's product for sorted pairs finds each expert by a 32-bit offset.
const MAX_SORTED_BYTES: usize = 1 << 31;

pub struct Stacked {
    /// `[experts, inputs, outputs]`.
    gate_up: Array,
    down: Array,
    activation: Box<dyn Gate>,
    routing: Routing,
}

impl Stacked {
    pub fn load(backend: &Backend, experts: &[Expert], routing: Routing) -> Result<Self> {
        let stacked = |parts: Vec<Tensor>| -> Result<Array> {
            let shape = [experts.len() as i32, -1, parts[0].shape[1] as i32];
            let weights = stack(backend, &parts)?.reshape(&shape)?.swap_axes(1, 2)?;
            weights.eval()?;
            Ok(weights)
        };
        Ok(Self {
            gate_up: stacked(
                experts
                    .iter()
                    .flat_map(|expert| [expert.gate.clone(), expert.up.clone()])
                    .collect(),
            )?,
            down: stacked(experts.iter().map(|expert| expert.down.clone()).collect())?,
            activation: backend.swiglu(experts[0].gate.shape[0])?,
            routing,
        })
    }

    /// Row `i` of `x` through expert `ids[i]`.
    fn run(&self, x: &Array, ids: &Array, sorted: bool) -> Result<Array> {
        // Not `expand_dims`: MLX's grouped product takes that axis's stride, 1, for the row length.
        let product = |x: &Array, weights| {
            ops::gather_mm(x.reshape(&[x.dim(0), 1, -1])?, weights, None, ids, sorted)?
                .squeeze_axes(&[1])
        };
        Ok(product(&self.activation.apply(&product(x, &self.gate_up)?)?, &self.down)?)
    }
}

impl Experts for Stacked {
    fn apply(&self, x: &Array, logits: &Array) -> Result<Array> {
        let (logits, count) = (logits.as_dtype(Dtype::Float32)?, self.routing.chosen as i32);
        // A sort, unlike a partition, settles ties by id.
        let chosen = ops::argsort_axis(logits.negative()?, 1)?.try_index((.., ..count))?;
        let shares = if self.routing.renormalises {
            ops::softmax_axis(logits.take_along_axis(&chosen, 1)?, 1, true)?
        } else {
            ops::softmax_axis(&logits, 1, true)?.take_along_axis(&chosen, 1)?
        };

        let (ids, copies) =
            (chosen.flatten(None, None)?, ops::repeat_axis::<f32>(x.clone(), count, 0)?);
        let outputs = if ids.size() < SORT_FROM || self.gate_up.nbytes() > MAX_SORTED_BYTES {
            self.run(&copies, &ids, false)?
        } else {
            let order = ops::argsort(&ids)?;
            let sorted = self.run(&copies.take_axis(&order, 0)?, &ids.take(&order)?, true)?;
            sorted.take_axis(ops::argsort(&order)?, 0)?
        };
        let weighted = outputs.reshape(&[x.dim(0), count, -1])?.multiply(shares.expand_dims(2)?)?;
        Ok(weighted.sum_axis(1, false)?.as_dtype(x.dtype())?)
    }
}
