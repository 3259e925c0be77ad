//! Granite, in which four constants scale the embedding, the scores, the branches and the logits.
//! The dense models are otherwise Llama. The hybrids have Mamba-2 in most layers and attention in
//! the others, each followed by a shared MLP and perhaps experts.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use slabserve_kernels::{Backend, Routing};

use super::decoder_config::DecoderConfig;
use super::llama::Llama;
use crate::Decoder;
use crate::config::{ConvKernelSize, ModelConfig, Size, StateSize, TimeStepLimits, derived_size};
use crate::decoder::Layer;
use crate::layers::{
    AttentionConfig, LayerKind, MambaConfig, Mlp, MoeConfig, Rotary, SelfAttention, SparseMoe,
    layers_of_kind, load_mamba,
};
use crate::weights::Weights;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    position_embedding_type: Option<String>,
    embedding_multiplier: Factor,
    attention_multiplier: Factor,
    residual_multiplier: Factor,
    logits_scaling: Factor,
}

/// A multiplier, which is one if it is null or absent.
#[derive(Deserialize)]
#[serde(try_from = "Option<f32>")]
struct Factor(f32);

impl Default for Factor {
    fn default() -> Self {
        Self(1.0)
    }
}

impl TryFrom<Option<f32>> for Factor {
    type Error = String;

    fn try_from(factor: Option<f32>) -> Result<Self, String> {
        let Some(factor) = factor else { return Ok(Self::default()) };
        factor.is_normal().then_some(Self(factor)).ok_or(format!("cannot scale by {factor}"))
    }
}

#[derive(Deserialize)]
struct MambaFields {
    mamba_n_heads: Option<Size>,
    mamba_expand: Option<f64>,
    mamba_n_groups: Option<Size>,
    mamba_d_state: Option<StateSize>,
    mamba_d_conv: Option<ConvKernelSize>,
    mamba_conv_bias: Option<bool>,
    mamba_proj_bias: Option<bool>,
    time_step_limit: Option<TimeStepLimits>,
}

#[derive(Deserialize)]
struct MlpFields {
    num_local_experts: Option<u16>,
    num_experts_per_tok: Option<usize>,
    intermediate_size: Size,
    shared_intermediate_size: Option<Size<0>>,
}

/// The dense models always have RoPE, though their configs have no `position_embedding_type`.
pub fn load_dense(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let (mut llama, fields): (_, Fields) = (Llama::read(config, 2048, None)?, config.parse()?);
    llama.attention.spec.scale = fields.attention_multiplier.0;
    fields.scale(llama.build(config, weights)?, weights.backend)
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let (decoder, fields): (_, Fields) = (DecoderConfig::read(config, 2048)?, config.parse()?);
    let recurrent = layers_of_kind(config, decoder.layers, LayerKind::Recurrent, |_| true)?;
    let mamba = mamba_config(config.parse()?, &decoder)?;

    let mut attention = AttentionConfig::read(config, None)?;
    let rotary = match fields.position_embedding_type.as_deref() {
        Some("rope") => Rotary::read(config, attention.spec.head_dim, decoder.context)?,
        Some("nope") | None => Rotary::none(),
        Some(other) => bail!("position_embedding_type {other:?} is not supported"),
    };
    attention.spec.frequencies = rotary.frequencies.len();
    attention.spec.scale = fields.attention_multiplier.0;

    let model = decoder.build(weights, rotary, |index| {
        let block = weights.at("model.layers").at(index);
        let mixer = if recurrent[index] {
            load_mamba(&block.at("mamba"), &mamba)?
        } else {
            SelfAttention::load(&block.at("self_attn"), &attention, None)?
        };
        decoder.block(&block, mixer, load_mlp(&block, config.parse()?, decoder.hidden)?)
    })?;
    fields.scale(model, weights.backend)
}

impl Fields {
    /// Applies the constants other than that of the scores.
    fn scale(&self, mut model: Decoder, backend: &Backend) -> Result<Decoder> {
        model.vocabulary.embedding_scale = backend.scale(self.embedding_multiplier.0)?;
        model.branch_scale = backend.scale(self.residual_multiplier.0)?;
        model.vocabulary.logit_scale = backend.scale(self.logits_scaling.0.recip())?;
        Ok(model)
    }
}

fn mamba_config(fields: MambaFields, decoder: &DecoderConfig) -> Result<MambaConfig> {
    let heads = fields.mamba_n_heads.map_or(128, |size| size.0);
    let expanded = fields.mamba_expand.unwrap_or(2.0) * decoder.hidden as f64;
    let width = derived_size(expanded as usize, "mamba_expand times hidden_size")?;
    ensure!(
        width.is_multiple_of(heads),
        "mamba_expand times hidden_size is {width}, which is not a multiple of mamba_n_heads {heads}"
    );
    Ok(MambaConfig {
        hidden: decoder.hidden,
        heads,
        head_dim: width / heads,
        groups: fields.mamba_n_groups.map_or(1, |size| size.0),
        state_size: fields.mamba_d_state.map_or(256, |size| size.0),
        taps: fields.mamba_d_conv.map_or(4, |size| size.0),
        conv_bias: fields.mamba_conv_bias != Some(false),
        projection_bias: fields.mamba_proj_bias == Some(true),
        step_limits: fields.time_step_limit,
        eps: decoder.eps,
        field_names: ["mamba_n_heads", "mamba_d_head", "mamba_n_groups"],
    })
}

fn load_mlp(block: &Weights, fields: MlpFields, hidden: usize) -> Result<Box<dyn Layer>> {
    let width = fields.shared_intermediate_size.map_or(1024, |size| size.0);
    // MLX's converter gives the shared MLP the usual names if there are no experts.
    let shared_expert = if width == 0 {
        None
    } else if block.has_under("mlp") {
        Some(Mlp::swiglu(&block.at("mlp"), [hidden, width])?)
    } else {
        let names = ["input_linear", "output_linear"];
        Some(Box::new(Mlp::fused(&block.at("shared_mlp"), names, [hidden, width])?) as _)
    };
    let experts = usize::from(fields.num_local_experts.unwrap_or(8));
    if experts == 0 {
        return shared_expert.context("shared_intermediate_size is 0, and there are no experts");
    }
    let routing = Routing::softmax(fields.num_experts_per_tok.unwrap_or(2), true);
    let config = MoeConfig { hidden, experts, width: fields.intermediate_size.0, routing };
    let weights = block.at("block_sparse_moe");
    let router = weights.linear("router.layer", [experts, hidden], false)?;
    let experts = config.load_experts(&weights, ["input_linear.weight", "output_linear.weight"])?;
    let routed = SparseMoe::new(router, experts);
    Ok(Box::new(SparseMoe { shared_expert, ..routed }))
}
