use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use anyhow::Result;
use mlx_rs::{Array, ops};

use super::{Activation, ActivationFn, ActivationOp};
use crate::Backend;
use crate::fused::Fused;

pub struct Composed {
    kind: Activation,
    /// Takes the gates and the values. An activation without gates takes its input as both.
    function: Fused<2>,
}

impl Composed {
    pub fn new(backend: &Backend, kind: Activation) -> Self {
        let function = backend.fused(move |[x, up]| {
            let y = match kind {
                Activation::Plain(function) => activated(function, x)?,
                Activation::Capped(cap) => {
                    ops::tanh(x.divide(number(cap))?)?.multiply(number(cap))?
                }
                Activation::Gated(function) => activated(function, x)?.multiply(up)?,
                Activation::Clamped { steepness, limit, .. } => {
                    let gate = ops::minimum(x, number(limit))?;
                    let up = ops::maximum(ops::minimum(up, number(limit))?, number(-limit))?;
                    let opened = ops::sigmoid(gate.multiply(number(steepness))?)?.multiply(gate)?;
                    opened.multiply(up.add(number(1.0))?)?
                }
            };
            Ok(y.as_dtype(x.dtype())?)
        });
        Self { kind, function }
    }
}

impl ActivationOp for Composed {
    fn kind(&self) -> Activation {
        self.kind
    }

    fn apply(&self, x: &Array) -> Result<Array> {
        let halves = match self.kind {
            Activation::Plain(_) | Activation::Capped(_) => return self.function.apply([x, x]),
            Activation::Clamped { interleaved: true, .. } => {
                x.reshape(&[-1, 2])?.split_equal(2, 1)?
            }
            Activation::Gated(_) | Activation::Clamped { .. } => x.split_equal(2, 1)?,
        };
        Ok(self.function.apply([&halves[0], &halves[1]])?.reshape(&[x.dim(0), -1])?)
    }
}

fn activated(function: ActivationFn, x: &Array) -> Result<Array> {
    let step = match function {
        ActivationFn::Silu => return Ok(ops::sigmoid(x)?.multiply(x)?),
        ActivationFn::SquaredRelu => return Ok(ops::maximum(x, number(0.0))?.square()?),
        ActivationFn::Gelu => ops::erf(x.multiply(number(FRAC_1_SQRT_2))?)?,
        ActivationFn::GeluTanh => {
            let cubic = x.multiply(number(0.044_715))?.multiply(x)?.multiply(x)?.add(x)?;
            ops::tanh(cubic.multiply(number(FRAC_2_PI.sqrt()))?)?
        }
    };
    Ok(step.add(number(1.0))?.multiply(number(0.5))?.multiply(x)?)
}

fn number(value: f32) -> Array {
    Array::from_f32(value)
}
