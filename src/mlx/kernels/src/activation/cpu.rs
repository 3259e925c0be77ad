use std::sync::Arc;

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype};
use pulp::Simd;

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
        widest!(|simd| match self {
            Self::Plain(function) => function.of_each(simd, x, y),
            Self::Capped(cap) => {
                for (y, x) in y.iter_mut().zip(x) {
                    *y = cap * (2.0 * math::sigmoid(x * (2.0 / cap)) - 1.0);
                }
            }
            Self::Gated(function) => {
                let (gates, values) = x.split_at(y.len());
                function.of_each(simd, gates, y);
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
    fn of_each<S: Simd>(self, simd: S, x: &[f32], y: &mut [f32]) {
        let pairs = y.iter_mut().zip(x);
        match self {
            Self::Silu => {
                for (y, &x) in pairs {
                    *y = x / (1.0 + math::fused_exp(simd, -x));
                }
            }
            Self::Gelu => {
                for (y, &x) in pairs {
                    *y = x * normal_distribution(simd, x);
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

/// The normal distribution's CDF, within 1e-6 (Abramowitz and Stegun, 26.2.19).
#[inline(always)]
fn normal_distribution<S: Simd>(simd: S, x: f32) -> f32 {
    let mut series = 5.383e-6;
    for term in [4.889_06e-5, 3.800_36e-5, 3.277_626_3e-3, 2.114_100_6e-2, 4.986_734_7e-2, 1.0] {
        series = math::mul_add(simd, series, x.abs(), term);
    }
    let tail = 0.5 / (0..4).fold(series, |power, _| power * power);
    if x < 0.0 { tail } else { 1.0 - tail }
}

#[inline(always)]
fn clamped(gate: f32, up: f32, steepness: f32, limit: f32) -> f32 {
    // Unlike `min` and `max`, comparisons keep a NaN.
    let at_most = |x: f32| if x > limit { limit } else { x };
    let (gate, up) = (at_most(gate), -at_most(-at_most(up)));
    gate * math::sigmoid(steepness * gate) * (up + 1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_normal_distribution_follows_its_integral() {
        let density = |x: f64| (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt();
        let mut integral = 0.0;
        for step in -30_000..30_000 {
            integral += density((f64::from(step) - 0.5) / 1000.0) / 1000.0;
            let found = widest!(|simd| normal_distribution(simd, step as f32 / 1000.0));
            assert!((f64::from(found) - integral).abs() < 1e-6, "{step}");
        }
    }
}
