use anyhow::{Context, Result};
use mlx_rs::{Array, ops};

use super::routing::Router;
use super::{Expert, Experts, Routing, Stack, stacks};
use crate::matmul::{Packed, stack, upload_order};
use crate::{Activation, ActivationOp, Backend, Tensor};

/// From this many pairs of a token and an expert on, sorting them by expert pays.
const SORT_FROM: usize = 64;

/// On CUDA, MLX's matmul for sorted pairs finds each expert by a 32-bit offset.
const MAX_SORTED_BYTES: usize = 1 << 31;

pub struct Stacked {
    gate_up: Vec<Projection>,
    down: Projection,
    activation: Box<dyn ActivationOp>,
    router: Router,
}

struct Projection {
    weights: Weights,
    /// `[experts, outputs]`.
    bias: Option<Array>,
    /// `[experts, inputs]`: the order of each expert's columns, if any were sorted.
    orders: Option<Array>,
}

enum Weights {
    /// `[experts, inputs, outputs]`.
    Plain(Array),
    Quantized(Packed),
}

impl Stacked {
    pub fn load(
        backend: &Backend,
        experts: &[Expert],
        routing: Routing,
        activation: Activation,
    ) -> Result<Self> {
        let load = |stack| Projection::load(backend, stack, experts.len() as i32);
        let mut gate_up = stacks(experts).into_iter().map(load).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            down: gate_up.pop().context("there are no experts")?,
            gate_up,
            activation: backend.activation(activation, experts[0].up.shape[0])?,
            router: Router::new(backend, routing, experts.len())?,
        })
    }

    /// Runs row `i` of `x` through expert `ids[i]`.
    fn run(&self, x: &Array, ids: &Array, sorted: bool) -> Result<Array> {
        let halves = self.gate_up.iter().map(|projection| projection.apply(x, ids, sorted));
        let both = ops::concatenate(&halves.collect::<Result<Vec<_>>>()?, 1)?;
        self.down.apply(&self.activation.apply(&both)?, ids, sorted)
    }
}

impl Projection {
    fn load(backend: &Backend, Stack { parts, bias }: Stack, experts: i32) -> Result<Self> {
        let by_expert = |rows: &Array| rows.reshape(&[experts, -1, rows.dim(1)]);
        let weights = match parts[0].scheme() {
            Some(_) => Weights::Quantized(Packed::load(backend, &parts)?.map(by_expert)?),
            None => {
                let weights = by_expert(&stack(backend, &parts)?)?.swap_axes(1, 2)?;
                weights.eval()?;
                Weights::Plain(weights)
            }
        };
        let bias = bias.map(|bias| backend.vector(&bias, backend.activations())).transpose()?;
        let orders = orders(&parts, experts as usize).map(|it| upload_order(backend, &it));
        let [bias, orders] = [bias, orders.transpose()?]
            .map(|it| it.map(|it| it.reshape(&[experts, -1])).transpose());
        Ok(Self { weights, bias: bias?, orders: orders? })
    }

    fn apply(&self, x: &Array, ids: &Array, sorted: bool) -> Result<Array> {
        let gather = |x: Array, orders: &Array| x.take_along_axis(orders.take_axis(ids, 0)?, 1);
        let x = self.orders.iter().try_fold(x.clone(), gather)?;
        // Avoid `expand_dims`: MLX's grouped matmul takes that axis's stride, 1, for the
        // row length.
        let x = x.reshape(&[x.dim(0), 1, -1])?;
        let y = match &self.weights {
            Weights::Plain(weights) => ops::gather_mm(
                x,
                weights,
                None,
                ids,
                sorted && weights.nbytes() <= MAX_SORTED_BYTES,
            )?,
            Weights::Quantized(weights) => weights.multiply_each(&x, ids, sorted)?,
        };
        let y = y.squeeze_axes(&[1])?;
        Ok(self.bias.iter().try_fold(y, |y, bias| y.add(bias.take_axis(ids, 0)?))?)
    }
}

/// The order of each expert's columns in turn, unless all are in the inputs' order.
fn orders(parts: &[Tensor], experts: usize) -> Option<Vec<u32>> {
    let unsorted = Vec::from_iter(0..parts[0].shape[1] as u32);
    let firsts = parts.iter().step_by(parts.len() / experts);
    let all = firsts.flat_map(|part| part.order().map_or(&unsorted[..], |order| &order[..]));
    parts.iter().any(|part| part.order().is_some()).then(|| all.copied().collect())
}

impl Experts for Stacked {
    fn apply(&self, x: &Array, logits: &Array) -> Result<Array> {
        let [chosen, shares] = self.router.choose(logits)?;
        let count = chosen.dim(1);
        let (ids, copies) =
            (chosen.flatten(None, None)?, ops::repeat_axis::<f32>(x.clone(), count, 0)?);
        let outputs = if ids.size() < SORT_FROM {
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
