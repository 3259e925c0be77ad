//! gpt-oss (arXiv 2508.10925): attention with sinks, which slides in every other layer, and experts
//! with biases and a clamped activation.

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;
use slabserve_kernels::{Activation, Expert, Routing};

use super::decoder_config::DecoderConfig;
use crate::Decoder;
use crate::config::{ModelConfig, Positive, Size};
use crate::decoder::Layer;
use crate::layers::{AttentionConfig, Rotary, SelfAttention, SparseMoe, patterned_windows};
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    intermediate_size: Size,
    num_local_experts: Size,
    num_experts_per_tok: usize,
    swiglu_alpha: Positive,
    swiglu_limit: Positive,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let config = &config.with_defaults(json!({
        "rms_norm_eps": 1e-5, "attention_bias": true, "num_key_value_heads": 8,
        "sliding_window": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7,
        "rope_theta": 150_000,
        "rope_parameters": {
            "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096,
            "truncate": false,
        },
    }));
    let (decoder, fields): (_, Fields) = (DecoderConfig::read(config, 131_072)?, config.parse()?);
    let attention = AttentionConfig::read(config, Some(64))?;
    let windows = patterned_windows(config, decoder.layers, 2)?;

    let rotary = Rotary::read(config, attention.spec.head_dim, decoder.context)?;
    decoder.build(weights, rotary, |index| {
        let (block, mut attention) = (weights.at("model.layers").at(index), attention.clone());
        attention.spec.sinks = Some(block.values("self_attn.sinks", &[attention.spec.heads])?);
        let self_attn = SelfAttention::load(&block.at("self_attn"), &attention, windows[index])?;
        decoder.block(&block, self_attn, load_moe(&block.at("mlp"), &fields, decoder.hidden)?)
    })
}

fn load_moe(mlp: &Weights, fields: &Fields, hidden: usize) -> Result<Box<dyn Layer>> {
    let (Size(count), Size(width)) = (fields.num_local_experts, fields.intermediate_size);
    let routing = Routing::softmax(fields.num_experts_per_tok, true);
    routing.ensure_fits(count)?;
    // MLX's converter splits the gate from the up projection.
    let (weights, interleaved) = (mlp.at("experts"), !mlp.has_under("experts.gate_proj"));
    let stack = |name: &str, outputs: usize, inputs: usize| -> Result<_> {
        let shape = [count, outputs, inputs];
        let (matrices, bias) = if !interleaved {
            (weights.at(name).tensor("weight", &shape)?, format!("{name}.bias"))
        } else if weights.has(name) {
            (weights.transposed(name, &shape)?, format!("{name}_bias"))
        } else {
            (weights.tensor(name, &shape)?, format!("{name}_bias"))
        };
        let biases = weights.values(&bias, &[count, outputs])?;
        let own = |id: usize| id * outputs..(id + 1) * outputs;
        Ok(Vec::from_iter((0..count).map(|id| (matrices.rows(own(id)), biases[own(id)].to_vec()))))
    };

    let widened: Vec<_> = if interleaved {
        let both = stack("gate_up_proj", 2 * width, hidden)?.into_iter();
        both.map(|(both, bias)| (both.rows(0..width), both.rows(width..2 * width), bias)).collect()
    } else {
        let (gates, ups) = (stack("gate_proj", width, hidden)?, stack("up_proj", width, hidden)?);
        let pairs = gates.into_iter().zip(ups);
        pairs.map(|(gate, up)| (gate.0, up.0, [gate.1, up.1].concat())).collect()
    };
    let experts: Vec<_> = (widened.into_iter().zip(stack("down_proj", hidden, width)?))
        .map(|((gate, up, first), (down, last))| Expert {
            gate: Some(gate),
            up,
            down,
            biases: Some([first, last]),
        })
        .collect();
    let (steepness, limit) = (fields.swiglu_alpha.0, fields.swiglu_limit.0);
    let activation = Activation::Clamped { steepness, limit, interleaved };
    let router = mlp.linear("router", [count, hidden], true)?;
    Ok(Box::new(SparseMoe::new(router, mlp.experts(&experts, routing, activation)?)))
}
