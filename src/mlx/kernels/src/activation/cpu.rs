use std::sync::Arc;

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype};

use super::{Activation, ActivationFn, ActivationOp};
use crate::cpu::{Workers, math, node, widest};
use crate::tensor::dims;

#[derive(Clone)]
pub struct ByRow {
    pub activation: Activation,
    pub width: usize,
    pub workers: Arc<Workers>,
}

impl ActivationOp for ByRow {
    fn kind(&self) -> Activation {
        self.activation
    }

    fn apply(&self, x: &Array) -> Result<Array> {
        let Self { activation, width, workers } = self.clone();
        let inputs = activation.inputs(width);
        ensure!(x.shape()[1..] == dims([inputs]), "cannot activate {:?}", x.shape());
        let [y] = node([x], [(&[x.dim(0), width as i32], Dtype::Float32)], move |[x], [y]| {
            let x = x.read::<f32>();
            workers.fill_rows(y.write(), width, |token, y| {
                activation.of_row(&x[token * inputs..][..inputs], y);
            });
        })?;
        Ok(y)
    }
}

impl Activation {
    /// Applies the activation to one token's row, on the host.
    pub(crate) fn of_row(self, x: &[f32], y: &mut [f32]) {
        widest!(|_simd| match self {
            Self::Plain(function) => function.of_each(x, y),
            Self::Capped(cap) => {
                for (y, x) in y.iter_mut().zip(x) {
                    *y = cap * (2.0 * math::sigmoid(x * (2.0 / cap)) - 1.0);
                }
            }
            Self::Gated(function) => {
                let (gates, values) = x.split_at(y.len());
                function.of_each(gates, y);
                y.iter_mut().zip(values).for_each(|(y, value)| *y *= value);
            }
            Self::Clamped { steepness, limit, interleaved: true } => {
                for (y, &[gate, up]) in y.iter_mut().zip(x.as_chunks().0) {
                    *y = clamped(gate, up, steepness, limit);
                }
            }
            Self::Clamped { steepness, limit, interleaved: false } => {
                let (gates, values) = x.split_at(y.len());
                for ((y, &gate), &up) in y.iter_mut().zip(gates).zip(values) {
                    *y = clamped(gate, up, steepness, limit);
                }
            }
        });
    }
}

impl ActivationFn {
    #[inline(always)]
    fn of_each(self, x: &[f32], y: &mut [f32]) {
        let pairs = y.iter_mut().zip(x);
        match self {
            Self::Silu => {
                for (y, &x) in pairs {
                    *y = math::silu(x);
                }
            }
            Self::Gelu => {
                for (y, &x) in pairs {
                    *y = x * normal_distribution(x);
                }
            }
            // (1 + tanh(u)) / 2 is sigmoid(2u).
            Self::GeluTanh => {
                for (y, &x) in pairs {
                    *y = x * math::sigmoid(1.595_769 * (x + 0.044_715 * x * x * x));
                }
            }
            Self::SquaredRelu => {
                for (y, &x) in pairs {
                    *y = if x < 0.0 { 0.0 } else { x * x };
                }
            }
        }
    }
}

/// The normal distribution's CDF, within 3e-7 (Abramowitz and Stegun, 7.1.26).
#[inline(always)]
fn normal_distribution(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2 * x.abs());
    let mut series = 0.0;
    for term in [1.061_405_4, -1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6] {
        series = (series + term) * t;
    }
    let tail = 0.5 * series * math::exp(-0.5 * x * x);
    if x < 0.0 { tail } else { 1.0 - tail }
}

#[inline(always)]
fn clamped(gate: f32, up: f32, steepness: f32, limit: f32) -> f32 {
    // Unlike `min` and `max`, comparisons keep a NaN.
    let at_most = |x: f32| if x > limit { limit } else { x };
    let (gate, up) = (at_most(gate), -at_most(-at_most(up)));
    gate * math::sigmoid(steepness * gate) * (up + 1.0)
}
