//! Qwen3.5 and Qwen3-Next: Gated DeltaNet in most layers and gated attention in the others, each
//! followed by an MLP or a mixture of experts. Qwen3.5 has Qwen3-VL's vision encoder, without
//! DeepStack.

use anyhow::{Context, Result};
use serde::Deserialize;
use slabserve_kernels::Routing;

use super::decoder_config::DecoderConfig;
use crate::Decoder;
use crate::config::{ModelConfig, Size};
use crate::decoder::Layer;
use crate::layers::{
    AttentionConfig, LayerKind, Mlp, MoeConfig, MropeSections, OutputGate, Rotary, SelfAttention,
    SparseLayers, SparseMoe, is_raw_conv, layers_of_kind, load_delta_net,
};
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

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let config = &config.of_text_model();
    let (mut decoder, fields): (_, Fields) =
        (DecoderConfig::read(config, 32_768)?, config.parse()?);
    decoder.find_text_model(weights);
    decoder.sections = Some(MropeSections::interleaved([11, 11, 10]).overridden_by(config)?);

    let interval = fields.full_attention_interval.map_or(4, |size| size.0);
    let recurrent = layers_of_kind(config, decoder.layers, LayerKind::Recurrent, |index| {
        !(index + 1).is_multiple_of(interval)
    })?;
    // Norm weights are stored minus one, unless MLX's converter has added it. That converter also
    // transposes the convolutions.
    let mut weights = weights.clone();
    let is_raw =
        |index| is_raw_conv(&weights.at(&decoder.names.layers).at(index).at("linear_attn.conv1d"));
    weights.norm_offset = if (0..decoder.layers).all(is_raw) { 1.0 } else { 0.0 };

    let mut attention = AttentionConfig::read(config, Some(256))?;
    let rotary = Rotary::read_partial(config, attention.spec.head_dim, 0.25, decoder.context)?;
    attention.spec.frequencies = rotary.frequencies.len();
    attention.head_norms = Some((["q_norm", "k_norm"], decoder.eps));
    attention.gated = true;

    let sparse: SparseLayers = config.parse()?;
    let model = decoder.build(&weights, rotary, |index| {
        let block = weights.at(&decoder.names.layers).at(index);
        let mixer = if recurrent[index] {
            load_delta_net(&block.at("linear_attn"), &config.parse()?, decoder.eps)?
        } else {
            SelfAttention::load(&block.at("self_attn"), &attention, None)?
        };
        let mlp = if fields.num_experts.is_some_and(|count| count > 0) && sparse.contains(index) {
            load_moe(&block.at("mlp"), config.parse()?, decoder.hidden)?
        } else {
            let Size(width) =
                fields.intermediate_size.context("config.json has no intermediate_size")?;
            Mlp::swiglu(&block.at("mlp"), [decoder.hidden, width])?
        };
        decoder.block(&block, mixer, mlp)
    })?;
    model.with_tower(vision::qwen::load_qwen3(config, &weights, &[])?)
}

fn load_moe(weights: &Weights, fields: ExpertFields, hidden: usize) -> Result<Box<dyn Layer>> {
    let routing =
        Routing::softmax(fields.num_experts_per_tok, fields.norm_topk_prob != Some(false));
    let config = MoeConfig {
        hidden,
        experts: fields.num_experts.0,
        width: fields.moe_intermediate_size.0,
        routing,
    };
    let routed = config.load(weights)?;
    let sizes = [hidden, fields.shared_expert_intermediate_size.0];
    let gate = weights.linear("shared_expert_gate", [1, hidden], false)?;
    Ok(Box::new(SparseMoe {
        shared_expert: Some(Mlp::swiglu(&weights.at("shared_expert"), sizes)?),
        shared_expert_gate: Some(OutputGate::new(weights, gate)?),
        ..routed
    }))
}
