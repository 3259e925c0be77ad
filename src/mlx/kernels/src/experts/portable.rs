use anyhow::Result;
use mlx_rs::{Array, ops};

use super::routing::Router;
use super::{Expert, Experts, Routing};
use crate::matmul::stack;
use crate::{Activation, Backend, Gate, Tensor};

/// From this many pairs of a token and an expert on, sorting them by expert pays.
const SORT_FROM: usize = 64;

/// On CUDA, MLX's product for sorted pairs finds each expert by a 32-bit offset.
const MAX_SORTED_BYTES: usize = 1 << 31;

pub struct Stacked {
    /// `[experts, inputs, outputs]`.
    gate_up: Array,
    down: Array,
    /// `[experts, outputs]`, for each of the two.
    biases: [Option<Array>; 2],
    activation: Box<dyn Gate>,
    router: Router,
}

impl Stacked {
    pub fn load(
        backend: &Backend,
        experts: &[Expert],
        routing: Routing,
        activation: Activation,
    ) -> Result<Self> {
        let stacked = |parts: Vec<Tensor>| -> Result<Array> {
            let shape = [experts.len() as i32, -1, parts[0].shape[1] as i32];
            let weights = stack(backend, &parts)?.reshape(&shape)?.swap_axes(1, 2)?;
            weights.eval()?;
            Ok(weights)
        };
        let bias = |which: usize| -> Result<Option<Array>> {
            let each = experts.iter().map(|expert| Some(&expert.biases.as_ref()?[which][..]));
            let Some(each) = each.collect::<Option<Vec<_>>>() else { return Ok(None) };
            let flat = backend.vector(&each.concat(), backend.activations())?;
            Ok(Some(flat.reshape(&[experts.len() as i32, -1])?))
        };
        Ok(Self {
            gate_up: stacked(
                experts
                    .iter()
                    .flat_map(|expert| [expert.gate.clone(), expert.up.clone()])
                    .collect(),
            )?,
            down: stacked(experts.iter().map(|expert| expert.down.clone()).collect())?,
            biases: [bias(0)?, bias(1)?],
            activation: backend.activation(activation, experts[0].gate.shape[0])?,
            router: Router::new(backend, routing, experts.len())?,
        })
    }

    /// Row `i` of `x` through expert `ids[i]`.
    fn run(&self, x: &Array, ids: &Array, sorted: bool) -> Result<Array> {
        // Not `expand_dims`: MLX's grouped product takes that axis's stride, 1, for the row length.
        let product = |x: &Array, weights, bias: &Option<Array>| {
            let y = ops::gather_mm(x.reshape(&[x.dim(0), 1, -1])?, weights, None, ids, sorted)?
                .squeeze_axes(&[1])?;
            bias.iter().try_fold(y, |y, bias| y.add(bias.take_axis(ids, 0)?))
        };
        let gated = self.activation.apply(&product(x, &self.gate_up, &self.biases[0])?)?;
        Ok(product(&gated, &self.down, &self.biases[1])?)
    }
}

impl Experts for Stacked {
    fn apply(&self, x: &Array, logits: &Array) -> Result<Array> {
        let [chosen, shares] = self.router.choose(logits)?;
        let count = chosen.dim(1);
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
