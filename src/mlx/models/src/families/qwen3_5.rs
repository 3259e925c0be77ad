//! Qwen3.5 and Qwen3-Next: Gated DeltaNet in most layers and gated attention in the others, each
//! followed by an MLP or a mixture of experts. Qwen3.5 has Qwen3-VL's vision tower, without its taps.

use anyhow::{Context, Result};
use serde::Deserialize;
use slabserve_kernels::Routing;

use super::outline::Outline;
use crate::Model;
use crate::config::{Config, Size};
use crate::layers::{
    AttentionConfig, LayerKind, Mixture, MixtureConfig, Mlp, Rotary, Sections, SelfAttention,
    SparseLayers, is_raw_conv, layers_of_kind, load_delta_net,
};
use crate::model::Layer;
use crate::vision;
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    full_attention_interval: Option<Size>,
    intermediate_size: Option<Size>,
    num_experts: Option<usize>,
}

#[derive(Deserialize)]
struct ExpertFields {
    num_experts: Size,
    num_experts_per_tok: usize,
    moe_intermediate_size: Size,
    shared_expert_intermediate_size: Size,
    norm_topk_prob: Option<bool>,
}

pub fn load(config: &Config, weights: &Weights) -> Result<Model> {
    let config = &config.of_text_model();
    let (mut outline, fields): (_, Fields) = (Outline::read(config, 32_768)?, config.parse()?);
    outline.find_body(weights);
    outline.sections = Some(Sections::interleaved([11, 11, 10]).unless_in(config)?);

    let interval = fields.full_attention_interval.map_or(4, |size| size.0);
    let recurrent = layers_of_kind(config, outline.layers, LayerKind::Recurrent, |index| {
        !(index + 1).is_multiple_of(interval)
    })?;
    // The converter that transposes convolutions also adds the one that norms are stored without.
    let mut weights = weights.clone();
    let is_raw =
        |index| is_raw_conv(&weights.at(&outline.names.layers).at(index).at("linear_attn.conv1d"));
    weights.norm_offset = if (0..outline.layers).all(is_raw) { 1.0 } else { 0.0 };

    let mut attention = AttentionConfig::read(config, Some(256))?;
    let rotary = Rotary::read_partial(config, attention.spec.head_dim, 0.25, outline.context)?;
    attention.spec.frequencies = rotary.frequencies.len();
    attention.head_norms = Some((["q_norm", "k_norm"], outline.eps));
    attention.gated = true;

    let sparse: SparseLayers = config.parse()?;
    let decoder = outline.build(&weights, rotary, |index| {
        let block = weights.at(&outline.names.layers).at(index);
        let mixer = if recurrent[index] {
            load_delta_net(&block.at("linear_attn"), &config.parse()?, outline.eps)?
        } else {
            SelfAttention::load(&block.at("self_attn"), &attention, None)?
        };
        let mlp = if fields.num_experts.is_some_and(|count| count > 0) && sparse.contains(index) {
            load_mixture(&block.at("mlp"), config.parse()?, outline.hidden)?
        } else {
            let Size(width) =
                fields.intermediate_size.context("config.json has no intermediate_size")?;
            Mlp::swiglu(&block.at("mlp"), [outline.hidden, width])?
        };
        outline.block(&block, mixer, mlp)
    })?;
    decoder.with_tower(vision::qwen::load_qwen3(config, &weights, &[])?)
}

fn load_mixture(weights: &Weights, fields: ExpertFields, hidden: usize) -> Result<Box<dyn Layer>> {
    let routing =
        Routing::softmax(fields.num_experts_per_tok, fields.norm_topk_prob != Some(false));
    let config = MixtureConfig {
        hidden,
        experts: fields.num_experts.0,
        width: fields.moe_intermediate_size.0,
        routing,
    };
    let routed = config.load(weights)?;
    let sizes = [hidden, fields.shared_expert_intermediate_size.0];
    Ok(Box::new(Mixture {
        shared_expert: Some(Mlp::swiglu(&weights.at("shared_expert"), sizes)?),
        shared_expert_gate: Some(weights.linear("shared_expert_gate", [1, hidden], false)?),
        ..routed
    }))
}
