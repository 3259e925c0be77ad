//! ModernBERT (arXiv 2412.13663): norms before each layer, RoPE, a gated MLP, and a window in most
//! layers.

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::json;
use slabserve_files::sentence_transformers::PoolingMode;
use slabserve_kernels::{Activation, AttentionBias, EncoderSpec};

use super::encoder_config::{EncoderConfig, find_body};
use crate::config::{Epsilon, ModelConfig, Size};
use crate::encoder::{Encoder, EncoderBlock};
use crate::layers::{LayerKind, Mlp, Rotary, activation_fn, layers_of_kind};
use crate::pooler::Pooler;
use crate::weights::Weights;

#[derive(Deserialize)]
struct Fields {
    hidden_activation: String,
    norm_eps: Epsilon,
    norm_bias: bool,
    attention_bias: bool,
    mlp_bias: bool,
    /// The width of a window, both sides together.
    local_attention: Size<1, { 1 << 16 }>,
    global_attn_every_n_layers: Size,
    global_rope_theta: f64,
    classifier_pooling: String,
    classifier_activation: String,
    classifier_bias: bool,
}

pub fn load(config: &ModelConfig, weights: &Weights) -> Result<(Encoder, Option<Pooler>)> {
    let config = &config.with_defaults(json!({
        "hidden_activation": "gelu", "norm_eps": 1e-5, "norm_bias": false, "attention_bias": false,
        "mlp_bias": false, "local_attention": 128, "global_attn_every_n_layers": 3,
        "global_rope_theta": 160_000, "local_rope_theta": 10_000, "classifier_pooling": "cls",
        "classifier_activation": "gelu", "classifier_bias": false,
    }));
    let (sizes, fields) = (EncoderConfig::read(config)?, config.parse::<Fields>()?);
    let (Size(hidden), Size(width), Size(layers), Size(context)) = (
        sizes.hidden_size,
        sizes.intermediate_size,
        sizes.num_hidden_layers,
        sizes.max_position_embeddings,
    );
    let spec = EncoderSpec { frequencies: sizes.attention().head_dim / 2, ..sizes.attention() };
    let is_local = layers_of_kind(config, layers, LayerKind::Sliding, |layer| {
        !layer.is_multiple_of(fields.global_attn_every_n_layers.0)
    })?;
    let theta = fields.global_rope_theta;
    let rotaries = [
        Rotary::read_full(&config.or("rope_theta", theta), spec.head_dim, context)?,
        Rotary::read_sliding(
            &config.or("local_rope_theta", theta),
            "local_rope_theta",
            spec.head_dim,
            context,
        )?,
    ];

    let body = find_body(weights, "layers")?;
    let gated = Activation::Gated(activation_fn(&fields.hidden_activation)?);
    let norm = |weights: &Weights, name| {
        weights.layer_norm(name, hidden, fields.norm_eps.0, fields.norm_bias)
    };
    let block = |index: usize| {
        let block = body.at("layers").at(index);
        let project =
            |name, outputs| block.projection(name, [outputs, hidden], fields.attention_bias);
        let window = AttentionBias::Window(fields.local_attention.0 / 2);
        let bias = if is_local[index] { window } else { AttentionBias::None };
        let up = block.projection("mlp.Wi", [2 * width, hidden], fields.mlp_bias)?;
        let down = block.projection("mlp.Wo", [hidden, width], fields.mlp_bias)?;
        Ok(EncoderBlock {
            qkv: block.matrix(&[project("attn.Wqkv", 3 * hidden)?])?,
            rope: Some(is_local[index].into()),
            attention: block.backend.encoder_attention(spec, bias)?,
            o_proj: block.matrix(&[project("attn.Wo", hidden)?])?,
            norm_after_attention: norm(&block, "mlp_norm")?,
            mlp: Mlp::new(&block, &[up], gated, down)?,
            norm_after_mlp: match index + 1 {
                next if next < layers => norm(&body.at("layers").at(next), "attn_norm")?,
                _ => norm(&body, "final_norm")?,
            },
        })
    };
    let ropes = rotaries.into_iter().map(|it| weights.backend.rope(it.frequencies, it.gain));
    let encoder = Encoder {
        vocabulary_size: sizes.vocab_size.0,
        hidden,
        context,
        word_embeddings: sizes.word_embeddings(&body, "embeddings.tok_embeddings")?,
        position_embeddings: None,
        embedding_norm: norm(&body, "embeddings.norm")?,
        ropes: ropes.collect::<Result<_>>()?,
        blocks: (0..layers).map(block).collect::<Result<_>>()?,
        is_post_norm: false,
    };
    let classifier = config.is_classifier()?.then(|| classifier(weights, &fields, hidden));
    Ok((encoder, classifier.transpose()?))
}

fn classifier(weights: &Weights, fields: &Fields, hidden: usize) -> Result<Pooler> {
    let mode = match fields.classifier_pooling.as_str() {
        "cls" => PoolingMode::Cls,
        "mean" => PoolingMode::Mean,
        other => bail!("classifier_pooling {other:?} is not one of cls and mean"),
    };
    let activation = Activation::Plain(activation_fn(&fields.classifier_activation)?);
    let dense = weights.at("head.dense");
    let norm = weights.layer_norm("head.norm", hidden, fields.norm_eps.0, fields.norm_bias)?;
    Pooler::new(weights.backend, mode, hidden)?
        .with_dense(&dense, hidden, fields.classifier_bias, Some(activation), Some(norm))?
        .with_classifier(weights, "classifier", true)
}
