use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use anyhow::Result;
use mlx_rs::{Array, ops};

use super::{Activation, ActivationFn, ActivationOp};

pub struct Composed(pub Activation);

impl ActivationOp for Composed {
    fn kind(&self) -> Activation {
        self.0
    }

    fn apply(&self, x: &Array) -> Result<Array> {
        let y = match self.0 {
            Activation::Plain(function) => activated(function, x)?,
            Activation::Capped(cap) => ops::tanh(x.divide(number(cap))?)?.multiply(number(cap))?,
            Activation::Gated(function) => {
                let halves = x.split_equal(2, 1)?;
                activated(function, &halves[0])?.multiply(&halves[1])?
            }
            Activation::Clamped { steepness, limit, interleaved } => {
                let rows = if interleaved { x.reshape(&[-1, 2])? } else { x.clone() };
                let halves = rows.split_equal(2, 1)?;
                let gate = ops::minimum(&halves[0], number(limit))?;
                let up = ops::maximum(ops::minimum(&halves[1], number(limit))?, number(-limit))?;
                let opened = ops::sigmoid(gate.multiply(number(steepness))?)?.multiply(gate)?;
                opened.multiply(up.add(number(1.0))?)?.reshape(&[x.dim(0), -1])?
            }
        };
        Ok(y.as_dtype(x.dtype())?)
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
