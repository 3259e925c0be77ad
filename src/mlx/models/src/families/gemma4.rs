//! Gemma 4's text model. Its full layers have larger heads than its sliding ones. The small models
//! have per-layer embeddings, and their last layers read the KV of earlier ones. One model has
//! experts beside each MLP. The vision and audio encoders are not read.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use mlx_rs::Array;
use serde::Deserialize;
use serde_json::json;
use slabserve_kernels::{Activation, ActivationFn, Experts, Norm, Routing};

use super::decoder_config::DecoderConfig;
use super::gemma::scale_vocabulary;
use crate::Decoder;
use crate::config::{ModelConfig, Positive, Size};
use crate::decoder::{Branch, ForwardContext, Layer};
use crate::layers::{
    AttentionConfig, Linear, Mlp, MoeConfig, PerLayerEmbedding, PerLayerInput, Rotary,
    SelfAttention, activation_fn, patterned_windows,
};
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    vocab_size: Size,
    intermediate_size: Size,
    hidden_activation: String,
    final_logit_softcapping: Option<Positive>,
    use_bidirectional_attention: Option<String>,
    global_head_dim: Size,
    num_global_key_value_heads: Option<Size>,
    /// transformers writes this in place of the last two. Its keys are layers, such as "05".
    per_layer_config: Option<BTreeMap<String, Heads>>,
    attention_k_eq_v: Option<bool>,
    num_kv_shared_layers: Option<usize>,
    use_double_wide_mlp: Option<bool>,
    vocab_size_per_layer_input: Size<0>,
    hidden_size_per_layer_input: Option<Size<0>>,
    enable_moe_block: Option<bool>,
}

/// How a layer's heads differ from those that the rest of the config gives.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Heads {
    head_dim: Option<Size>,
    num_key_value_heads: Option<Size>,
}

#[derive(Deserialize)]
struct ExpertFields {
    num_experts: Size,
    top_k_experts: usize,
    moe_intermediate_size: Size,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<Decoder> {
    let config = &with_defaults(&config.of_text_model());
    let (mut decoder, fields): (_, Fields) =
        (DecoderConfig::of_any_activation(config, 131_072)?, config.parse()?);
    ensure!(
        matches!(fields.use_bidirectional_attention.as_deref(), None | Some("vision")),
        "use_bidirectional_attention is supported only for vision"
    );
    decoder.find_text_model(weights);
    let (hidden, layers) = (decoder.hidden, decoder.layers);
    let function = activation_fn(&fields.hidden_activation)?;
    let mut windows = patterned_windows(config, layers, 6)?;
    // As in transformers, the last layer is full whatever the config says.
    windows[layers - 1] = None;
    let attention = fields.attention(config, &windows, decoder.eps)?;
    let per_layer_width = fields.hidden_size_per_layer_input.filter(|width| width.0 > 0);

    let block = |index: usize| -> Result<Vec<Branch>> {
        let (block, attention) = (&weights.at(&decoder.names.layers).at(index), &attention[index]);
        let self_attn = SelfAttention::load(&block.at("self_attn"), attention, windows[index])?;
        let is_wide = fields.use_double_wide_mlp == Some(true) && attention.shared_slab.is_some();
        let sizes = [hidden, fields.intermediate_size.0 * if is_wide { 2 } else { 1 }];
        let mlp = Box::new(Mlp::gated(&block.at("mlp"), Mlp::GATED_NAMES, sizes, function, false)?);
        let [before, after] = ["pre_feedforward_layernorm", "post_feedforward_layernorm"];
        let mut branches = vec![
            decoder.sandwich(block, ["input_layernorm", "post_attention_layernorm"], self_attn)?,
            if fields.enable_moe_block == Some(true) {
                let dense =
                    decoder.sandwich(block, [before, "post_feedforward_layernorm_1"], mlp)?;
                let both = MlpAndExperts::load(block, &decoder, config.parse()?, function, dense)?;
                decoder.post_normed(block, after, both)?
            } else {
                decoder.sandwich(block, [before, after], mlp)?
            },
        ];
        if let Some(Size(width)) = per_layer_width {
            let input = PerLayerInput::load(block, index, [hidden, width], function)?;
            branches.push(decoder.post_normed(block, "post_per_layer_input_norm", input)?);
        }
        let (last, scalar) = (branches.len() - 1, block.values("layer_scalar", &[1])?[0]);
        branches[last].stream_scale = weights.backend.scale(scalar)?;
        Ok(branches)
    };

    let first_sliding = windows.iter().position(Option::is_some).unwrap_or(0);
    let [full, sliding] = [layers - 1, first_sliding].map(|layer| attention[layer].spec.head_dim);
    let sliding = Rotary::read_sliding(config, "rope_local_base_freq", sliding, decoder.context)?;
    let full = Rotary::read_full(config, full, decoder.context)?;
    let mut model =
        decoder.build(weights, full, block)?.with_second_rope(weights.backend, sliding)?;
    if let Some(Size(width)) = per_layer_width {
        let Size(rows) = fields.vocab_size_per_layer_input;
        ensure!(rows >= fields.vocab_size.0, "vocab_size_per_layer_input is below vocab_size");
        let body = weights.find_module("layers", "embed_tokens", "model");
        let body = body.context("the checkpoint has no layers")?;
        model.per_layer_embedding =
            Some(PerLayerEmbedding::load(&body, [rows, hidden], [layers, width], decoder.eps)?);
    }
    scale_vocabulary(model, weights.backend, fields.final_logit_softcapping)
}

fn with_defaults(config: &ModelConfig) -> ModelConfig {
    let rope = json!({
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6,
        },
    });
    config.or("rope_parameters", rope).or("sliding_window", 512).with_defaults(json!({
        "vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "global_head_dim": 512, "hidden_activation": "gelu_pytorch_tanh",
        "vocab_size_per_layer_input": 262_144, "hidden_size_per_layer_input": 256,
        "tie_word_embeddings": true,
    }))
}

impl Fields {
    /// Returns the attention of each layer.
    fn attention(
        &self,
        config: &ModelConfig,
        windows: &[Option<usize>],
        eps: f32,
    ) -> Result<Vec<AttentionConfig>> {
        let with_own_kv = windows.len().saturating_sub(self.num_kv_shared_layers.unwrap_or(0));
        let mut all: Vec<AttentionConfig> = Vec::new();
        for (index, window) in windows.iter().enumerate() {
            let mut own = self.with_heads_of(config, index, window.is_none())?;
            (own.spec.scale, own.uses_second_rope) = (1.0, window.is_some());
            (own.head_norms, own.normalises_values) = (Some((["q_norm", "k_norm"], eps)), true);
            if window.is_none() && self.attention_k_eq_v == Some(true) {
                own.v_name = "k_proj";
            }
            // The layers with KV of their own have one slab each, so a slab has its layer's index.
            let last_alike = windows[..index.min(with_own_kv)].iter().rposition(|it| it == window);
            if index >= with_own_kv {
                let problem = || format!("num_kv_shared_layers leaves layer {index} no KV to read");
                own.shared_slab = Some(last_alike.with_context(problem)?);
            }
            let heads = |it: &AttentionConfig| [it.spec.kv_heads, it.spec.head_dim];
            ensure!(
                last_alike.is_none_or(|other| heads(&all[other]) == heads(&own)),
                "per_layer_config must give the same heads to all layers of one type"
            );
            all.push(own);
        }
        Ok(all)
    }

    fn with_heads_of(
        &self,
        config: &ModelConfig,
        layer: usize,
        is_full: bool,
    ) -> Result<AttentionConfig> {
        let heads = match &self.per_layer_config {
            Some(listed) => {
                let own = listed.iter().find(|(key, _)| key.parse() == Ok(layer));
                own.map(|(_, &heads)| heads).unwrap_or_default()
            }
            None if is_full => Heads {
                head_dim: Some(self.global_head_dim),
                num_key_value_heads: (self.num_global_key_value_heads)
                    .filter(|_| self.attention_k_eq_v == Some(true)),
            },
            None => Heads::default(),
        };
        let mut own = config.0.clone();
        for (key, size) in
            [("head_dim", heads.head_dim), ("num_key_value_heads", heads.num_key_value_heads)]
        {
            if let Some(Size(size)) = size {
                own[key] = size.into();
            }
        }
        AttentionConfig::read(&ModelConfig(own), None)
    }
}

/// The sum of an MLP and of routed experts. The two and the router each have their own norms.
struct MlpAndExperts {
    dense: Branch,
    router_norm: Box<dyn Norm>,
    router: Linear,
    norm_before: Box<dyn Norm>,
    experts: Box<dyn Experts>,
    norm_after: Box<dyn Norm>,
}

impl Layer for MlpAndExperts {
    fn forward(&self, x: &Array, ctx: &mut ForwardContext) -> Result<Array> {
        let dense = self.dense.layer.forward(&self.dense.norm.apply(x)?, ctx)?;
        let logits = self.router.apply(&self.router_norm.apply(x)?, &ctx.batch.adapters)?;
        let routed = self.experts.apply(&self.norm_before.apply(x)?, &logits)?;
        Ok(dense.add(self.norm_after.apply(&routed)?)?)
    }
}

impl MlpAndExperts {
    fn load(
        block: &Weights,
        decoder: &DecoderConfig,
        fields: ExpertFields,
        function: ActivationFn,
        dense: Branch,
    ) -> Result<Box<dyn Layer>> {
        let ExpertFields { num_experts: Size(count), top_k_experts: chosen, .. } = fields;
        ensure!((1..=count).contains(&chosen), "top_k_experts must be 1 to {count}, not {chosen}");
        let scales = Some(block.values("router.per_expert_scale", &[count])?);
        let routing = Routing { scales, ..Routing::softmax(chosen, true) };
        let (hidden, Size(width)) = (decoder.hidden, fields.moe_intermediate_size);
        let config = MoeConfig { hidden, experts: count, width, routing };
        let experts = config.find_experts(block, ["experts.gate_up_proj", "experts.down_proj"])?;

        let mut router_scale = block.values("router.scale", &[hidden])?;
        router_scale.iter_mut().for_each(|scale| *scale /= (hidden as f32).sqrt());
        Ok(Box::new(Self {
            dense,
            router_norm: block.backend.rms_norm(router_scale, decoder.eps)?,
            router: block.linear("router.proj", [count, hidden], false)?,
            norm_before: decoder.load_norm(block, "pre_feedforward_layernorm_2")?,
            experts: block.experts(&experts, config.routing, Activation::Gated(function))?,
            norm_after: decoder.load_norm(block, "post_feedforward_layernorm_2")?,
        }))
    }
}
