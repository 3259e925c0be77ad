use anyhow::{Result, ensure};
use mlx_rs::Array;
use serde::Deserialize;
use slabserve_kernels::{Activation, Expert, Experts, Routing, Tensor};

use super::{Linear, Mlp, OutputGate};
use crate::config::Size;
use crate::decoder::{ForwardContext, Layer};
use crate::weights::Weights;

/// A mixture of experts: each token goes to a few routed experts, and to a shared one if there is
/// one.
pub struct SparseMoe {
    pub router: Linear,
    pub experts: Box<dyn Experts>,
    /// The projections to and from a narrower space in which the routed experts work.
    pub latent: Option<[Linear; 2]>,
    pub shared_expert: Option<Box<dyn Layer>>,
    pub shared_expert_gate: Option<OutputGate>,
}

impl Layer for SparseMoe {
    fn forward(&self, x: &Array, ctx: &mut ForwardContext) -> Result<Array> {
        let adapters = &ctx.batch.adapters;
        let logits = self.router.apply(x, adapters)?;
        let routed = match &self.latent {
            Some([to, from]) => {
                from.apply(&self.experts.apply(&to.apply(x, adapters)?, &logits)?, adapters)?
            }
            None => self.experts.apply(x, &logits)?,
        };
        let Some(shared_expert) = &self.shared_expert else { return Ok(routed) };
        let mut shared = shared_expert.forward(x, ctx)?;
        if let Some(gate) = &self.shared_expert_gate {
            shared = gate.apply(x, &shared, adapters)?;
        }
        Ok(routed.add(shared)?)
    }
}

impl SparseMoe {
    /// Makes a layer with no shared expert.
    pub fn new(router: Linear, experts: Box<dyn Experts>) -> Self {
        Self { router, experts, latent: None, shared_expert: None, shared_expert_gate: None }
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
        Ok(SparseMoe::new(router, experts))
    }

    /// Loads experts that are gated by SiLU.
    pub fn load_experts(
        &self,
        weights: &Weights,
        fused_names: [&str; 2],
    ) -> Result<Box<dyn Experts>> {
        let experts = self.find_experts(weights, fused_names)?;
        weights.experts(&experts, self.routing.clone(), Activation::SWIGLU)
    }

    /// A checkpoint has its experts one by one, stacked by MLX's converter, or stacked with gate
    /// and up fused, under `fused_names`.
    pub fn find_experts(&self, weights: &Weights, fused_names: [&str; 2]) -> Result<Vec<Expert>> {
        let Self { hidden, experts: count, width, routing: Routing { chosen, .. } } = *self;
        ensure!(
            (1..=count).contains(&chosen),
            "num_experts_per_tok must be 1 to {count}, not {chosen}"
        );
        if fused_names.iter().any(|name| weights.has(name)) {
            return self.find_fused(weights, fused_names);
        }
        let names =
            if weights.has_under("experts.0.w1") { ["w1", "w3", "w2"] } else { Mlp::GATED_NAMES };
        let stacks =
            ["switch_mlp", "experts.switch_glu"].into_iter().find(|it| weights.has_under(it));
        let matrix = |part: usize, id, shape| {
            let stack = stacks.map(|stacks| format!("{stacks}.{}.weight", names[part]));
            self.find_matrix(weights, stack.as_deref(), id, names[part], shape)
        };
        let expert = |id| {
            Ok(Expert {
                gate: Some(matrix(0, id, [width, hidden])?),
                up: matrix(1, id, [width, hidden])?,
                down: matrix(2, id, [hidden, width])?,
                biases: None,
            })
        };
        (0..count).map(expert).collect()
    }

    /// Finds one expert's projection `name`, which is part of the tensor `stack` if that is given.
    pub fn find_matrix(
        &self,
        weights: &Weights,
        stack: Option<&str>,
        id: usize,
        name: &str,
        [rows, inputs]: [usize; 2],
    ) -> Result<Tensor> {
        let Some(stack) = stack else {
            return weights.tensor(&format!("experts.{id}.{name}.weight"), &[rows, inputs]);
        };
        Ok(weights.tensor(stack, &[self.experts, rows, inputs])?.rows(id * rows..(id + 1) * rows))
    }

    fn find_fused(&self, weights: &Weights, [gate_up, down]: [&str; 2]) -> Result<Vec<Expert>> {
        let Self { hidden, experts: count, width, .. } = *self;
        // Qwen3-VL stores the inputs first. One of the two matrices may be square, but never both.
        let has_inputs_first = weights.shape_of(gate_up) == Some(&[count, hidden, 2 * width])
            && weights.shape_of(down) == Some(&[count, width, hidden]);
        let find = if has_inputs_first { Weights::transposed } else { Weights::tensor };
        let halves = find(weights, gate_up, &[count, 2 * width, hidden])?;
        let downs = find(weights, down, &[count, hidden, width])?;
        let half = |index: usize| halves.rows(index * width..(index + 1) * width);
        let expert = |id: usize| Expert {
            gate: Some(half(2 * id)),
            up: half(2 * id + 1),
            down: downs.rows(id * hidden..(id + 1) * hidden),
            biases: None,
        };
        Ok((0..count).map(expert).collect())
    }
}
