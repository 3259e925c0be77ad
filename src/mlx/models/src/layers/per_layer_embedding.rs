//! Gemma's per-layer embeddings: each token has a short vector for each layer, which that layer
//! gates and adds to the stream.

use std::f32::consts::FRAC_1_SQRT_2;

use anyhow::Result;
use mlx_rs::{Array, ops};
use slabserve_kernels::{
    Activation, ActivationFn, ActivationOp, AdapterChoices, Matrix, Norm, Scale,
};

use super::Linear;
use crate::config::derived_size;
use crate::decoder::{ForwardContext, Layer};
use crate::quantization::Role;
use crate::weights::Weights;

/// Makes each layer's input from a second embedding and a projection of the first.
pub struct PerLayerEmbedding {
    table: Box<dyn Matrix>,
    table_scale: Scale,
    projection: Linear,
    norm: Box<dyn Norm>,
    sum_scale: Scale,
    layers: usize,
    width: usize,
}

/// Computes `projection(activation(gate(x)) * input)`.
pub struct PerLayerInput {
    layer: usize,
    gate: Linear,
    activation: Box<dyn ActivationOp>,
    projection: Linear,
}

impl PerLayerEmbedding {
    /// Returns `[tokens, width]` for each layer.
    pub fn embed(
        &self,
        tokens: &Array,
        embedded: &Array,
        adapters: &AdapterChoices,
    ) -> Result<Vec<Array>> {
        let looked_up = self.table_scale.apply(self.table.rows(tokens)?)?;
        let projected = self.projection.apply(embedded, adapters)?;
        let normed = self.norm.apply(&projected.reshape(&[-1, self.width as i32])?)?;
        let sum = self.sum_scale.apply(normed.reshape(looked_up.shape())?.add(looked_up)?)?;
        Ok(sum.split_equal(self.layers as i32, 1)?)
    }

    /// `weights` are those of the text model, and `width` is that of one layer's input.
    pub fn load(
        weights: &Weights,
        [vocabulary, hidden]: [usize; 2],
        [layers, width]: [usize; 2],
        eps: f32,
    ) -> Result<Self> {
        let all = derived_size(layers * width, "num_hidden_layers * hidden_size_per_layer_input")?;
        let table = weights.module("embed_tokens_per_layer", [vocabulary, all], Role::Embedding)?;
        Ok(Self {
            table: weights.matrix(&[table])?,
            table_scale: weights.backend.scale((width as f32).sqrt())?,
            projection: weights.linear("per_layer_model_projection", [all, hidden], false)?,
            // The projection is to be divided by the root of `hidden`, which under a norm only
            // makes epsilon count for more.
            norm: weights.rms_norm("per_layer_projection_norm", width, eps * hidden as f32)?,
            sum_scale: weights.backend.scale(FRAC_1_SQRT_2)?,
            layers,
            width,
        })
    }
}

impl Layer for PerLayerInput {
    fn forward(&self, x: &Array, ctx: &mut ForwardContext) -> Result<Array> {
        let adapters = &ctx.batch.adapters;
        let both = [&self.gate.apply(x, adapters)?, &ctx.per_layer_inputs[self.layer]];
        self.projection.apply(&self.activation.apply(&ops::concatenate(&both, 1)?)?, adapters)
    }
}

impl PerLayerInput {
    pub fn load(
        block: &Weights,
        layer: usize,
        [hidden, width]: [usize; 2],
        function: ActivationFn,
    ) -> Result<Box<dyn Layer>> {
        Ok(Box::new(Self {
            layer,
            gate: block.linear("per_layer_input_gate", [width, hidden], false)?,
            activation: block.backend.activation(Activation::Gated(function), width)?,
            projection: block.linear("per_layer_projection", [hidden, width], false)?,
        }))
    }
}
