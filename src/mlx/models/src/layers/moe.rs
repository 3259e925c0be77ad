use anyhow::{Result, ensure};
use mlx_rs::Array;
use serde::Deserialize;
use slabserve_kernels::{Activation, Backend, Expert, Experts, Routing};

use super::{Linear, Mlp};
use crate::config::Size;
use crate::decoder::{ForwardContext, Layer};
use crate::weights::Weights;

/// A mixture of experts: each token goes to a few routed experts, and to a shared one if there is
/// one.
pub struct SparseMoe {
    pub router: Linear,
    pub experts: Box<dyn Experts>,
    pub shared_expert: Option<Box<dyn Layer>>,
    pub shared_expert_gate: Option<Linear>,
    pub backend: Backend,
}

impl Layer for SparseMoe {
    fn forward(&self, x: &Array, ctx: &mut ForwardContext) -> Result<Array> {
        let adapters = &ctx.batch.adapters;
        let routed = self.experts.apply(x, &self.router.apply(x, adapters)?)?;
        let Some(shared_expert) = &self.shared_expert else { return Ok(routed) };
        let mut shared = shared_expert.forward(x, ctx)?;
        if let Some(gate) = &self.shared_expert_gate {
            shared = self.backend.sigmoid_gate(&shared, &gate.apply(x, adapters)?)?;
        }
        Ok(routed.add(shared)?)
    }
}

impl SparseMoe {
    /// Makes a layer with no shared expert.
    pub fn new(weights: &Weights, router: Linear, experts: Box<dyn Experts>) -> Self {
        let backend = weights.backend.clone();
        Self { router, experts, shared_expert: None, shared_expert_gate: None, backend }
    }
}

/// The fields in which Qwen's configs say which layers have experts.
#[derive(Deserialize)]
pub struct SparseLayers {
    decoder_sparse_step: Option<Size>,
    mlp_only_layers: Option<Vec<usize>>,
}

impl SparseLayers {
    pub fn contains(&self, layer: usize) -> bool {
        (layer + 1).is_multiple_of(self.decoder_sparse_step.map_or(1, |size| size.0))
            && !self.mlp_only_layers.iter().flatten().any(|&dense| dense == layer)
    }
}

#[derive(Clone)]
pub struct MoeConfig {
    pub hidden: usize,
    pub experts: usize,
    pub width: usize,
    pub routing: Routing,
}

impl MoeConfig {
    /// Loads the router named `gate` and its experts, with no shared expert.
    pub fn load(&self, weights: &Weights) -> Result<SparseMoe> {
        let router = weights.linear("gate", [self.experts, self.hidden], false)?;
        let experts = self.load_experts(weights, ["experts.gate_up_proj", "experts.down_proj"])?;
        Ok(SparseMoe::new(weights, router, experts))
    }

    /// A checkpoint has its experts one by one, stacked by MLX's converter, or stacked with gate
    /// and up fused, under `fused_names`.
    pub fn load_experts(
        &self,
        weights: &Weights,
        fused_names: [&str; 2],
    ) -> Result<Box<dyn Experts>> {
        let Self { hidden, experts: count, width, ref routing } = *self;
        let chosen = routing.chosen;
        ensure!(
            (1..=count).contains(&chosen),
            "num_experts_per_tok must be 1 to {count}, not {chosen}"
        );
        let [gate, up, down] =
            if weights.has_under("experts.0.w1") { ["w1", "w3", "w2"] } else { Mlp::GATED_NAMES };
        let is_fused = fused_names.iter().any(|name| weights.has(name));
        let is_stacked = weights.has_under("switch_mlp");
        let expert = |id: usize| {
            let of_stack = |name: &str, rows, inputs| -> Result<_> {
                Ok(weights.tensor(name, &[count, rows, inputs])?.rows(id * rows..(id + 1) * rows))
            };
            if is_fused {
                let both = of_stack(fused_names[0], 2 * width, hidden)?;
                let down = of_stack(fused_names[1], hidden, width)?;
                return Ok(Expert {
                    gate: both.rows(0..width),
                    up: both.rows(width..2 * width),
                    down,
                    biases: None,
                });
            }
            let part = |name: &str, rows, inputs| {
                if is_stacked {
                    return of_stack(&format!("switch_mlp.{name}.weight"), rows, inputs);
                }
                weights.tensor(&format!("experts.{id}.{name}.weight"), &[rows, inputs])
            };
            Ok(Expert {
                gate: part(gate, width, hidden)?,
                up: part(up, width, hidden)?,
                down: part(down, hidden, width)?,
                biases: None,
            })
        };
        weights.experts(
            &(0..count).map(expert).collect::<Result<Vec<_>>>()?,
            routing.clone(),
            Activation::SWIGLU,
        )
    }
}
