use anyhow::Result;
use mlx_rs::Array;
use slabserve_kernels::{Conv, GatedNorm, Head, Recurrence, Stateful};

use super::Linear;
use crate::decoder::{ForwardContext, Layer};
use crate::weights::Weights;

/// The structure that Gated DeltaNet and Mamba-2 share.
pub struct RecurrentMixer {
    /// This projects to the queries, keys and values, then the gates, then each head's controls.
    pub in_proj: Linear,
    pub conv1d: Conv,
    pub recurrence: Recurrence,
    pub norm: Box<dyn GatedNorm>,
    pub out_proj: Linear,
}

impl Layer for RecurrentMixer {
    fn forward(&self, x: &Array, ctx: &mut ForwardContext) -> Result<Array> {
        let adapters = &ctx.batch.adapters;
        // The projection is not rounded, because the state would carry the error on to later
        // tokens.
        let projected = self.in_proj.apply_finely(x, adapters)?;
        let qkv = self.conv1d.apply(&projected, ctx.batch, ctx.next_slab()?)?;
        let recalled = self.recurrence.apply(&qkv, &projected, ctx.batch, ctx.next_slab()?)?;
        self.out_proj.apply(&self.norm.apply(&recalled, &projected)?, adapters)
    }

    fn states(&self) -> Vec<&dyn Stateful> {
        vec![&self.conv1d, &self.recurrence]
    }
}

/// Loads the parameters of each head. `skips` has one entry for each.
pub fn load_heads(weights: &Weights, skips: Vec<f32>) -> Result<Vec<Head>> {
    let (log_rates, biases) =
        (weights.values("A_log", &[skips.len()])?, weights.values("dt_bias", &[skips.len()])?);
    let heads = log_rates.into_iter().zip(biases).zip(skips);
    Ok(heads
        .map(|((log_rate, step_bias), skip)| Head { rate: log_rate.exp(), step_bias, skip })
        .collect())
}
