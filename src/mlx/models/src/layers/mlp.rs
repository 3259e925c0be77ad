use anyhow::{Result, bail};
use mlx_rs::Array;
use slabserve_kernels::{Activation, ActivationFn, ActivationOp, AdapterChoices, Scale};

use super::Linear;
use crate::decoder::{ForwardContext, Layer};
use crate::weights::{Projection, Weights};

/// Computes `down(activation(up(x)))`. It keeps no state, so vision encoders use it too.
pub struct Mlp {
    up_proj: Linear,
    activation: Box<dyn ActivationOp>,
    activation_scale: Scale,
    down_proj: Linear,
}

impl Layer for Mlp {
    fn forward(&self, x: &Array, ctx: &mut ForwardContext) -> Result<Array> {
        self.adapted(x, &ctx.batch.adapters)
    }
}

impl Mlp {
    pub const GATED_NAMES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

    pub fn apply(&self, x: &Array) -> Result<Array> {
        self.adapted(x, &AdapterChoices::default())
    }

    fn adapted(&self, x: &Array, adapters: &AdapterChoices) -> Result<Array> {
        let activated = self.up_proj.apply_activated(x, &*self.activation, adapters)?;
        self.down_proj.apply(&self.activation_scale.apply(activated)?, adapters)
    }

    /// Loads two linear layers with an activation function between them.
    pub fn plain(
        weights: &Weights,
        [up, down]: [&str; 2],
        [inputs, width, outputs]: [usize; 3],
        function: ActivationFn,
        biased: bool,
    ) -> Result<Self> {
        let up = weights.projection(up, [width, inputs], biased)?;
        let down = weights.projection(down, [outputs, width], biased)?;
        let mut mlp = Self::new(weights, &[up], Activation::Plain(function), down)?;
        // With no gate, AWQ has no matrix to fold the scales of `down`'s inputs into.
        if weights.has("act.scales") {
            let factors =
                Vec::from_iter(weights.values("act.scales", &[width])?.into_iter().map(f32::recip));
            mlp.activation_scale = weights.backend.scale_columns(&factors)?;
        }
        Ok(mlp)
    }

    /// Loads an MLP that computes `down(activation(gate(x)) * up(x))`.
    pub fn gated(
        weights: &Weights,
        [gate, up, down]: [&str; 3],
        [hidden, width]: [usize; 2],
        function: ActivationFn,
        biased: bool,
    ) -> Result<Self> {
        let widen = |name| weights.projection(name, [width, hidden], biased);
        let gate_and_up = [widen(gate)?, widen(up)?];
        let down = weights.projection(down, [hidden, width], biased)?;
        Self::new(weights, &gate_and_up, Activation::Gated(function), down)
    }

    /// Loads Llama's MLP, which is gated by SiLU and has no biases.
    pub fn swiglu(weights: &Weights, sizes: [usize; 2]) -> Result<Box<dyn Layer>> {
        Ok(Box::new(Self::gated(weights, Self::GATED_NAMES, sizes, ActivationFn::Silu, false)?))
    }

    /// Loads an MLP gated by SiLU whose gate and up projections are stored as one matrix.
    pub fn fused(
        weights: &Weights,
        [gate_and_up, down]: [&str; 2],
        [hidden, width]: [usize; 2],
    ) -> Result<Self> {
        let gate_and_up = weights.projection(gate_and_up, [2 * width, hidden], false)?;
        let down = weights.projection(down, [hidden, width], false)?;
        Self::new(weights, &[gate_and_up], Activation::SWIGLU, down)
    }

    pub fn new(
        weights: &Weights,
        up: &[Projection],
        activation: Activation,
        down: Projection,
    ) -> Result<Self> {
        Ok(Self {
            up_proj: weights.fuse(up)?,
            activation: weights.backend.activation(activation, down.weight.shape[1])?,
            activation_scale: Scale::NONE,
            down_proj: weights.fuse(&[down])?,
        })
    }
}

/// Returns the activation function that a config's `hidden_act` names.
pub fn activation_fn(name: &str) -> Result<ActivationFn> {
    Ok(match name {
        "silu" | "swish" => ActivationFn::Silu,
        "gelu" => ActivationFn::Gelu,
        "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast" => ActivationFn::GeluTanh,
        "relu2" => ActivationFn::SquaredRelu,
        _ => bail!("the activation {name:?} is not supported"),
    })
}
